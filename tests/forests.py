"""Random models with awkward trees, and slow float64 versions of what they predict."""

import dataclasses
import itertools
import math

import jax
import numpy as np

import jaxobj
from jaxobj.data.schema import Schema


def left_codes(tree, node):
    return np.flatnonzero(
        np.unpackbits(np.asarray(tree.left_categories)[node], bitorder="little")[1:]
    )


FEATURES, CODES = 5, 15  # the last feature is read as categories, and at some nodes as a number
SCHEMA = Schema.of_numbers(FEATURES)
NUMBERS = [-np.inf, -2.5, -1, -0.0, 0.0, 1e-30, 1, 1.5, 2, 3, 14, 15, 1e30, np.inf, np.nan]


def rows(rng, count):
    """Many lie on a threshold."""
    X = rng.choice(NUMBERS, (count, FEATURES))
    X[::2, -1] = rng.integers(0, CODES, len(X[::2]))
    return X


def _tree(rng, leaves, depth, shape):
    nodes, level, size = 2 * leaves - 1, {0: 0}, 1
    left = np.arange(nodes, dtype=np.int32)
    for _ in range(rng.integers(leaves // 2, leaves)):
        ready = [n for n in level if left[n] == n and level[n] < depth]
        node = ready[-1] if rng.random() < 0.5 else rng.choice(ready)  # some paths grow long
        left[node] = size
        level |= dict.fromkeys((size, size + 1), level[node] + 1)
        size += 2
    is_split = left != np.arange(nodes)
    feature = rng.integers(0, FEATURES, nodes, np.int32)
    is_categorical = is_split & (feature == FEATURES - 1) & (rng.random(nodes) < 0.8)
    missing_left = ~is_split | (rng.random(nodes) < 0.5)
    sets = np.c_[missing_left, rng.random((nodes, CODES)) < 0.5]
    cover = rng.exponential(size=nodes) * (rng.random(nodes) < 0.9)
    for node in np.flatnonzero(is_split)[::-1]:
        cover[node] = cover[left[node]] + cover[left[node] + 1]
    threshold = np.where(is_split & ~is_categorical, rng.choice(NUMBERS[:-1], nodes), np.nan)
    return jaxobj.Tree(
        feature, threshold, missing_left, left, is_categorical,
        np.packbits(sets, axis=1, bitorder="little"), rng.normal(size=(nodes, *shape)),
        np.zeros(nodes), cover, depth, SCHEMA,
    )  # fmt: skip


def model(rng, rounds=6, leaves=12, depth=7, outputs=None, by_output=False):
    shape = () if outputs is None else (outputs,)
    stacked, leaf = ((rounds, *shape), ()) if by_output else ((rounds,), shape)
    trees = [_tree(rng, leaves, depth, leaf) for _ in range(math.prod(stacked))]
    stack = jax.tree.map(lambda *x: np.reshape(x, (*stacked, *x[0].shape)), *trees)
    stack = jax.device_put(dataclasses.replace(stack, by_output=by_output))
    history = jaxobj.History(np.zeros(rounds), None, np.zeros(rounds, np.int8))
    status = jaxobj.Status(np.int32(0), np.int32(0))
    parts = None, rng.normal(size=shape), stack, history, np.int32(rounds), status, False
    return jax.device_put(jaxobj.Model(*parts))


def _mean(tree, X, known, node=0):
    """Splits on the `known` features follow the rows, and the others divide by cover."""
    left = tree.left[node]
    if left == node:
        return np.tile(np.ravel(tree.value[node]).astype(float), (len(X), 1))
    x = X[:, tree.feature[node]].astype(tree.threshold.dtype)
    if tree.feature[node] not in known:
        share = np.full(len(X), _cover(tree, left) / _cover(tree, node))
    elif tree.is_categorical[node]:
        is_code = np.isin(x, np.arange(CODES))
        share = np.where(is_code, np.isin(x, left_codes(tree, node)), tree.missing_left[node])
    else:
        share = np.where(np.isnan(x), tree.missing_left[node], x < tree.threshold[node])
    below = _mean(tree, X, known, left), _mean(tree, X, known, left + 1)
    return share[:, None] * below[0] + (1 - share[:, None]) * below[1]


def _cover(tree, node):
    left = tree.left[node]
    if left == node:
        return max(float(tree.cover[node]), 1e-6 * float(tree.cover[0]), 1e-30)
    return _cover(tree, left) + _cover(tree, left + 1)


def margin(model, X, rounds=None, known=range(FEATURES)):
    trees, intercept = jax.device_get((model.trees, model.intercept))
    total = np.tile(np.ravel(intercept).astype(float), (len(X), 1))
    for index in np.ndindex(trees.left[:rounds].shape[:-1]):
        tree = jax.tree.map(lambda x, index=index: x[index], trees)
        total[:, list(index[1:]) or slice(None)] += _mean(tree, X, known)
    return total.reshape(len(X), *intercept.shape)


def shapley_values(model, X, rounds=None):
    """From the definition, over every set of features; and then the bias."""
    sets = [
        s for size in range(FEATURES + 1) for s in itertools.combinations(range(FEATURES), size)
    ]
    worth = {frozenset(known): margin(model, X, rounds, known) for known in sets}
    values = [
        sum(
            (worth[known | {feature}] - worth[known]) / math.comb(FEATURES - 1, len(known))
            for known in worth
            if feature not in known
        )
        / FEATURES
        for feature in range(FEATURES)
    ]
    return np.stack([*values, worth[frozenset()]], axis=-1)
