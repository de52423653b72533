"""`Objective.check`: what is wrong, or unusual, about a loss."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj._core.arrays import along_rows
from jaxobj._core.programs import program
from jaxobj._core.status import Fault
from jaxobj.data.rows import Rows
from jaxobj.steps.apart import Apart
from jaxobj.steps.look import Look, diagonal
from jaxobj.steps.loss import Loss
from jaxobj.steps.survey import Survey

_WRONG_SHARE = 0.05  # of the rows; fewer than this may be rounding, or a jump in the loss


@dataclasses.dataclass(frozen=True)
class Report:
    """Print it. The shares are of the rows, and `step` is how `step="auto"` will start."""

    heading: str
    problems: tuple[str, ...]
    zero_curvature: float
    negative_curvature: float
    step: str
    holds_back: bool  # whether an output sets a scale, so that some rows will shape no tree

    @property
    def ok(self) -> bool:
        return not self.problems

    def __repr__(self) -> str:
        plans = {
            "newton": "take Newton steps",
            "search": "grow trees on a secant curvature, and set their leaves by line search",
        }
        findings = [f"Problem: {problem}" for problem in self.problems]
        lines = [
            *(findings or ["The derivatives are finite, and no fault was found in them."]),
            f"The curvature is zero in {self.zero_curvature:.0%} of rows, and negative in "
            f"{self.negative_curvature:.0%}.",
            f'step="auto" will {plans[self.step]}.',
            *["One output sets a scale, so a fifth of the rows will check each step."]
            * self.holds_back,
        ]
        return "\n  ".join([self.heading, *lines])


def _non_finite(losses: Array, g: Array, h: Array) -> list[str]:
    causes = {
        "The loss": "Check the labels' range and any log, root or division; if the loss is "
        "undefined at this margin, set `start=`.",
        "The gradient": "The loss is finite, so the usual cause is a `where` whose unused branch "
        "is NaN or infinite: guard that branch's input too. A root or norm of 0 does the same.",
        "The Hessian": "The usual cause is a power between 1 and 2, or a root, of exactly 0. Add "
        "a small constant inside it.",
    }
    for (what, cause), values in zip(causes.items(), (losses, g, h), strict=True):
        bad = np.flatnonzero(~np.isfinite(values).reshape(len(values), -1).all(1))
        if len(bad):
            return [f"{what} is not finite in {len(bad)} rows, first in row {bad[0]}. {cause}"]
    return []


def _differences(sample: Apart) -> tuple[Array, Array, Array]:
    """Each slope, the differences either side, and whether it fails to lie between them."""
    g, here, eps = sample.slopes(), sample.losses(), np.finfo(sample.margin.dtype).eps
    step = jnp.maximum(0.01 * sample.typical_distance()[None], 64 * eps * abs(sample.margin))
    here = along_rows(here, g)
    moves = [(sample.margin + sign * step) - sample.margin for sign in (1, -1)]
    sides = jnp.stack([(sample.each_alone(Apart.losses, move) - here) / move for move in moves])
    slack = 0.02 * (abs(sides).max(0) + abs(sides).mean((0, 1))[None]) + 16 * eps * abs(here) / step
    return g, sides.mean(0), (g < sides.min(0) - slack) | (g > sides.max(0) + slack)


def _wrong_slope(differences: tuple[Array, ...], index: Array) -> list[str]:
    g, difference, is_wrong = (np.reshape(x, (len(index), -1)) for x in differences)
    for output in np.flatnonzero(is_wrong.mean(0) > _WRONG_SHARE):
        row = is_wrong[:, output].argmax()
        return [
            f"The slope disagrees with finite differences in {is_wrong[:, output].mean():.0%} of "
            f"rows: row {index[row]} has {g[row, output]:.4g} against "
            f"{difference[row, output]:.4g}. Look for `stop_gradient`, a custom derivative, or "
            "two kinks that meet."
        ]
    return []


@program
def _examine(
    objective: Loss, margin: Array, rows: Rows
) -> tuple[tuple[Array, Array, Array], Array, tuple[Array, ...], Array, Look]:
    survey = Survey.at(objective, margin, rows, rows.sample_index())
    differences = _differences(survey.sample)
    return survey.raw, survey.places, differences, survey.has_no_slope(), survey.look()


def report_on(objective: Loss, margin: Array, rows: Rows, heading: str) -> Report:
    (losses, g, h), index, differences, is_flat, look = _examine(objective, margin, rows)
    problems = _non_finite(losses, g, h) or [Fault.NO_GRADIENT.value] * bool(is_flat)
    h = diagonal(h).reshape(len(rows), -1)
    return Report(
        heading,
        tuple(problems or _wrong_slope(differences, index)),
        float(rows.mean((h == 0).any(1) * 1.0)),
        float(rows.mean((h < 0).any(1) * 1.0)),
        "newton" if look.trusts_newton else "search",
        bool(look.has_scale),
    )
