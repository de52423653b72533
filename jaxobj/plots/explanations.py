"""Plots of how a model's margin depends on its features."""

import dataclasses
import math
from typing import TYPE_CHECKING

import numpy as np

from jaxobj._core.arrays import MAX_ROWS, whole_number
from jaxobj._core.extras import require
from jaxobj._core.types import Numbers
from jaxobj.boosting.model import Model
from jaxobj.data.binned import BinnedData
from jaxobj.data.features import as_rows, match_features
from jaxobj.data.kinds import TIMES, Kind
from jaxobj.data.schema import Schema, column_position
from jaxobj.data.sparse import as_scipy
from jaxobj.kernels.sparse import SparseRows
from jaxobj.plots.axes import new_axes, plain_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CATEGORIES_SHOWN = 30
_DENSE_CELLS = 2**25  # that are made of a sparse matrix, over all outputs


def _sample(model: Model, X: Numbers, most_rows: int) -> np.ndarray:
    """Rows as numbers and codes, evenly spaced if there are too many."""
    model.status.check()
    if isinstance(X, BinnedData):
        raise TypeError("`X` is binned, but the plot shows its values. Pass the raw rows.")
    schema = model.trees.schema
    values = match_features(as_rows(X, schema)[0], schema)
    if not (rows := len(values)):
        raise ValueError("`X` has no rows.")
    count = min(rows, whole_number(most_rows, "most_rows", 1, MAX_ROWS))
    if not isinstance(values, SparseRows):
        return 1 * np.asarray(values)[np.arange(count) * rows // count]  # not booleans
    count = min(count, max(1, _DENSE_CELLS // (len(schema) * model.intercept.size)))
    stored = as_scipy(values)[np.arange(count) * rows // count].tocoo()
    dense = np.tile(values.absent.astype(np.result_type(np.float32, values.dtype)), (count, 1))
    dense[stored.row, stored.col] = stored.data
    return dense


def _taking_codes(model: Model) -> Model:
    """The same model, for rows that `_sample` has read."""
    schema = model.trees.schema
    kind: Kind = "unknown"
    schema = dataclasses.replace(schema, levels=(None,) * len(schema), kinds=(kind,) * len(schema))
    return dataclasses.replace(model, trees=dataclasses.replace(model.trees, schema=schema))


def _mean_margins(model: Model, values: np.ndarray, feature: int, grid: np.ndarray) -> np.ndarray:
    """`[grid, outputs]`."""
    model, values, means = _taking_codes(model), values.copy(), []
    for value in grid:
        values[:, feature] = value
        means.append(np.asarray(model.margin(values), np.float64).mean(0).ravel())
    return np.array(means)


def _chosen_output(model: Model, output: int) -> tuple[int, str]:
    """Its position, and the name of its margin."""
    output = whole_number(output, "output", 0, math.prod(model.intercept.shape) - 1)
    return output, f"margin[{output}]" if model.intercept.shape else "margin"


def _value_text(schema: Schema, feature: int, value: float) -> str:
    levels, kind = schema.levels[feature], schema.kinds[feature]
    if np.isnan(value):
        return "missing"
    if levels is not None:
        return str(levels[int(value)])
    if kind in TIMES and np.isfinite(value):
        return str(_as_times(np.asarray(value), kind).item()) + " UTC" * (kind == "zoned")
    return f"{value:.6g}"


def _as_times(microseconds: np.ndarray, kind: Kind) -> np.ndarray:
    return microseconds.astype(np.int64).astype("m8[us]" if kind == "duration" else "M8[us]")


def contributions(
    model: Model,
    X: Numbers,
    *,
    top: int = 20,
    output: int = 0,
    most_rows: int = 2000,
    ax: "Axes | None" = None,
) -> "Axes":
    """The `top` features' contributions to the margin, the largest on average first.

    One row gets a bar for each feature. More get a dot each, coloured by the feature's rank.
    """
    model.require_single("contributions")
    (output, margin), top = _chosen_output(model, output), whole_number(top, "top", 1, 1000)
    values, schema = _sample(model, X, most_rows), model.trees.schema
    found = np.asarray(_taking_codes(model).contributions(values))
    found = found.reshape(len(values), -1, len(schema) + 1)[:, output]
    order = np.argsort(-abs(found[:, :-1]).mean(0), kind="stable")[:top].tolist()
    ax = new_axes(size=(6.4, 1.4 + 0.3 * len(order))) if ax is None else ax
    ax.axvline(0, color="0.8", linewidth=0.8, zorder=0)
    labels, title = (
        [plain_text(schema.label(feature)) for feature in order],
        f"contribution to {margin}",
    )
    if len(values) == 1:
        ax.barh(range(len(order)), found[0, order], color=np.where(found[0, order] > 0, "C3", "C0"))
        texts = (plain_text(_value_text(schema, feature, values[0, feature])) for feature in order)
        labels = [f"{name} = {text}" for name, text in zip(labels, texts, strict=True)]
        title += f" (bias {found[0, -1]:.4g}, total {found[0].sum():.4g})"
    else:
        _swarm(
            ax,
            found[:, order],
            np.where(np.take(schema.categorical, order), np.nan, values[:, order]),
        )
    ax.set_yticks(range(len(order)), labels)
    ax.set(xlabel=title, ylim=(len(order) - 0.4, -0.6))
    return ax


def _swarm(ax: "Axes", places: np.ndarray, values: np.ndarray) -> None:
    """A band of dots for each column. Those whose value is NaN are grey."""
    heights, ranks = np.zeros(places.shape), np.full(places.shape, np.nan)
    edges = np.histogram_bin_edges(places, 100)
    scatter = np.random.default_rng(0).uniform(-0.4, 0.4, len(places))
    for band, (place, value) in enumerate(zip(places.T, values.T, strict=True)):
        cell = np.searchsorted(edges[1:-1], place)
        crowd = np.bincount(cell)[cell]
        heights[:, band] = band + scatter * np.sqrt(crowd / crowd.max())
        is_known = ~np.isnan(value)
        known = np.sort(value[is_known])
        twice = sum(np.searchsorted(known, value[is_known], side) for side in ("left", "right"))
        ranks[is_known, band] = twice / (2 * max(1, len(known)))
    colours = require("matplotlib").colormaps["coolwarm"].with_extremes(bad="0.45")
    dots = ax.scatter(
        places.T.ravel(), heights.T.ravel(), s=6, c=ranks.T.ravel(), cmap=colours, vmin=0, vmax=1,
        linewidths=0, plotnonfinite=True,
    )  # fmt: skip
    bar = ax.figure.colorbar(dots, ax=ax, label="the feature's value", aspect=40)
    bar.set_ticks([0, 1], labels=["low", "high"])


def partial_dependence(
    model: Model,
    X: Numbers,
    feature: str | int,
    *,
    points: int = 50,
    output: int = 0,
    most_rows: int = 2000,
    ax: "Axes | None" = None,
) -> "Axes":
    """The mean margin of the rows of `X`, with `feature` set to each of its values in turn.

    A number takes `points` quantiles, and categories get a dot each, the commonest first.
    """
    model.require_single("partial_dependence")
    (output, margin), schema = _chosen_output(model, output), model.trees.schema
    feature = column_position(feature, schema.names, len(schema), "feature")
    values, points = _sample(model, X, most_rows), whole_number(points, "points", 2, 10_000)
    column, kind = values[:, feature], schema.kinds[feature]
    if not len(known := column[np.isfinite(column)]):
        raise ValueError(
            f"Column {schema.label(feature)!r} of `X` has no value that the model knows, so there "
            "is nothing to vary. Pass rows that have some."
        )
    if schema.categorical[feature]:
        codes, counts = np.unique(known, return_counts=True)
        grid = codes[np.argsort(-counts, kind="stable")[:_CATEGORIES_SHOWN]]
    else:
        grid = np.unique(np.quantile(known, np.linspace(0, 1, points), method="nearest"))
    means = _mean_margins(model, values, feature, grid)[:, output]
    ax, name = new_axes() if ax is None else ax, plain_text(schema.label(feature))
    if schema.categorical[feature]:
        ax.plot(means, range(len(grid)), "o")
        ax.set_yticks(range(len(grid)), [plain_text(_value_text(schema, feature, x)) for x in grid])
        ax.set(xlabel=f"mean {margin}", ylabel=name, ylim=(len(grid) - 0.4, -0.6))
        return ax
    if kind == "duration":
        grid, name = grid / 1e6, f"{name} (seconds)"
    ax.plot(_as_times(grid, kind) if kind in ("datetime", "zoned") else grid, means, marker=".")
    ax.set(xlabel=name + " (UTC)" * (kind == "zoned"), ylabel=f"mean {margin}")
    if kind in ("datetime", "zoned"):
        ax.tick_params("x", labelrotation=30)
    return ax
