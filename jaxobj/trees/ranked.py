"""Growing on categories' ranks as extra columns, and turning those splits into sets."""

import dataclasses
from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxobj._core.pytree import pytree, static
from jaxobj.data.binned import BinnedData
from jaxobj.data.extending import with_columns
from jaxobj.data.rows import Rows
from jaxobj.kernels.sharding import RowShards, with_rows_on
from jaxobj.splits.newton import Regularizers
from jaxobj.trees.grow import grow_on
from jaxobj.trees.limits import Limits
from jaxobj.trees.tree import Tree, packed_sets

RANK_BINS = 256


@pytree
class Ranked:
    """A table with a few ranks for each of its `columns`, after its own features."""

    data: BinnedData
    columns: tuple[int, ...] = static()
    of_codes: Array  # [ranks, codes]: the bin that prediction gives each category
    is_telling: Array  # [ranks]
    is_present: Array  # [columns, codes]
    is_thin: Array  # [columns]
    values: Array  # the table's own, for routing its rows as prediction does

    @classmethod
    def of(
        cls, data: BinnedData, columns: tuple[int, ...], of_rows: Array, of_codes: Array,
        is_telling: Array, is_present: Array, is_thin: Array,
    ) -> "Ranked":  # fmt: skip
        """Each array's first axis is the columns, and that of a column's ranks follows."""
        of_rows, of_codes, is_telling = (
            x.reshape(-1, *x.shape[2:]) for x in (of_rows, of_codes, is_telling)
        )
        wider = with_columns(data, with_rows_on(data.shards, of_rows.T), RANK_BINS)
        return cls(
            wider, columns, of_codes, is_telling, is_present, is_thin, cast(Array, data.values())
        )

    @property
    def _features(self) -> int:
        return self.values.shape[1]

    @property
    def _each(self) -> int:
        return len(self.of_codes) // len(self.columns)

    @property
    def _sources(self) -> np.ndarray:
        """The table's column that each of `data`'s comes from."""
        return np.r_[: self._features, np.repeat(self.columns, self._each)].astype(np.int32)

    def grow(
        self, g: Array, h: Array, rules: Regularizers, limits: Limits, counts: Array | None
    ) -> tuple[Tree, Array]:
        """Like `grow_on`. The leaves are those that rows reach by their out-of-fold ranks."""
        is_usable = jnp.concatenate([jnp.ones(self._features, bool), self.is_telling])
        if limits.is_usable is not None:
            is_usable &= limits.is_usable[self._sources]
        luck = jnp.zeros(len(is_usable), g.dtype).at[np.array(self.columns)]
        limits = dataclasses.replace(
            limits,
            is_usable=is_usable,
            luck=luck.set(self.is_thin * _gain_by_luck(g, h, rules, self.data.shards)),
            stand_ins=tuple(self._sources[self._features :].tolist()),
        )
        tree, leaf = grow_on(self.data, g, h, rules, limits, counts)
        return self._as_sets(tree), leaf

    def _as_sets(self, tree: Tree) -> Tree:
        rank = tree.feature - self._features
        is_rank, goes_left = (
            rank >= 0,
            self.of_codes[jnp.maximum(rank, 0)] < tree.threshold[:, None],
        )
        sets = packed_sets(goes_left)
        return dataclasses.replace(
            tree,
            feature=jnp.asarray(self._sources)[tree.feature],
            threshold=jnp.where(is_rank, jnp.nan, tree.threshold),
            missing_left=jnp.where(is_rank, goes_left[:, 0], tree.missing_left),
            is_categorical=tree.is_categorical | is_rank,
            left_categories=jnp.where(
                is_rank[:, None], sets, tree.left_categories[:, : sets.shape[1]]
            ),
        )

    def as_in_training(self, trees: Tree, values: Array) -> tuple[Tree, Array]:
        """Stacked trees whose sets are cuts of a rank again, where they can be; and their input."""
        position = np.full(self._features, -1)
        position[list(self.columns)] = range(len(self.columns))

        def one(tree: Tree) -> Tree:
            column = jnp.asarray(position)[tree.feature]
            ranks = column[:, None] * self._each + jnp.arange(self._each)[None]
            bins, is_absent = self.of_codes[ranks].astype(int), ~self.is_present[column][:, None]
            goes_left = jnp.unpackbits(
                tree.left_categories, axis=1, count=bins.shape[2], bitorder="little"
            )[:, None].astype(bool)
            cut = jnp.where(goes_left | is_absent, RANK_BINS, bins).min(2)
            fits = (is_absent | (goes_left == (bins < cut[..., None]))).all(2)
            fits &= self.is_telling[ranks] & (tree.is_categorical & (column >= 0))[:, None]
            is_rank, at = fits.any(1), (jnp.arange(len(fits)), fits.argmax(1))
            return dataclasses.replace(
                tree,
                feature=jnp.where(is_rank, self._features + ranks[at], tree.feature).astype(
                    np.int32
                ),
                threshold=jnp.where(is_rank, cut[at], tree.threshold),
                is_categorical=tree.is_categorical & ~is_rank,
            )

        ranks = self.data.codes[:, self._features :].astype(values.dtype)

        def one_round(trees: Tree) -> Tree:
            return dataclasses.replace(trees.each_output(one), by_output=True)

        return lax.map(one_round if trees.by_output else one, trees), jnp.concatenate(
            [values, ranks], axis=1
        )


def _gain_by_luck(g: Array, h: Array, rules: Regularizers, shards: RowShards | None) -> Array:
    """What one more free weight gains from noise alone, for the output where that is most."""
    (g, h), total = lax.stop_gradient((g.reshape(len(g), -1), h)), Rows(None, shards=shards).total
    bend = total(jnp.diagonal(h, axis1=1, axis2=2) if h.ndim == 3 else h.reshape(g.shape))
    gains = total(g * (g / jnp.where(bend > 0, bend, jnp.inf)[None])) / 2
    return (gains if rules.influence is None else gains * rules.influence).max()
