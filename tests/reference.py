"""Slow float64 versions of the maths, written from the formulae, that the tests compare with."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parent.parent


def weight(g, h, reg_lambda=1.0, reg_alpha=0.0, max_delta_step=0.0):
    G, H = np.sum(g, 0, dtype=float), np.sum(h, 0, dtype=float)
    if H.ndim == 2:
        return -np.linalg.solve(H + reg_lambda * np.eye(len(G)), G)
    curvature = H + reg_lambda
    shrunk = np.sign(G) * np.maximum(abs(G) - reg_alpha, 0)
    w = np.where(curvature > 0, -shrunk / np.where(curvature > 0, curvature, 1), 0)
    return np.clip(w, -max_delta_step, max_delta_step) if max_delta_step else w


def score(g, h, reg_lambda=1.0, reg_alpha=0.0, max_delta_step=0.0):
    G, H = np.sum(g, 0, dtype=float), np.sum(h, 0, dtype=float)
    w = weight(g, h, reg_lambda, reg_alpha, max_delta_step)
    bend = w @ H @ w if H.ndim == 2 else np.sum(H * w * w)
    return -2 * np.sum(G * w + reg_alpha * abs(w) + reg_lambda * w * w / 2) - bend


def gain(goes_left, g, h, gamma=0.0, min_child_weight=0.0, min_child_rows=1, **rules):
    sides = goes_left, ~goes_left
    for side in sides:
        H = np.sum(h[side], 0, dtype=float)
        if (
            side.sum() < min_child_rows
            or np.mean(np.diag(H) if H.ndim == 2 else H) < min_child_weight
        ):
            return -np.inf
    return (sum(score(g[s], h[s], **rules) for s in sides) - score(g, h, **rules)) / 2 - gamma


def goes_left(column, threshold, missing_left):
    return np.where(np.isnan(column), missing_left, column < threshold)


def gains(X, g, h, thresholds, **rules):
    """The gain at each given threshold, with missing values sent the better way."""
    result = np.full(thresholds.shape, -np.inf)
    for f, c in np.argwhere(~np.isnan(thresholds)):
        ways = [goes_left(X[:, f], thresholds[f, c], way) for way in (False, True)]
        result[f, c] = max(gain(way, g, h, **rules) for way in ways)
    return result


def best_gain(X, g, h, **rules):
    """Over every partition that a threshold can make."""
    return max(
        gain(goes_left(column, value, way), g, h, **rules)
        for column in X.T
        for value in [-np.inf, *np.unique(column[~np.isnan(column)])]
        for way in (False, True)
    )


def table(rows=600, features=5, seed=0, missing=0.1):
    """Features with at most 40 distinct values and some gaps, and a noisy target."""
    rng = np.random.default_rng(seed)
    X = rng.integers(0, 40, (rows, features)).astype(np.float32)
    y = X[:, 0] * X[:, 1] / 400 + np.sin(X[:, 2] / 4) + rng.normal(0, 0.5, rows)
    X[rng.random(X.shape) < missing] = np.nan
    return X, y.astype(np.float32)


def run_script(code, timeout=300, **environment):
    """Run Python in a new process, and return what it printed."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
