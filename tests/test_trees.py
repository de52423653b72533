import jax
import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal

import jaxobj


def assert_greedy(tree, X, g, h, **rules):
    """Every node holds its rows' best split, and every leaf their Newton weight."""
    tree, predicted = jax.device_get(tree), tree.predict(X)
    pending = [(0, 0, np.arange(len(X)))]
    while pending:
        node, depth, rows = pending.pop()
        assert len(rows)
        own = X[rows], g[rows], h[rows]
        best = reference.best_gain(*own, **rules) if depth < tree.depth else 0
        assert_allclose(tree.gain[node], max(best, 0), rtol=1e-4, atol=1e-4)
        if tree.is_leaf[node]:
            weight = reference.weight(*own[1:], reg_lambda=rules["reg_lambda"])
            assert_allclose(predicted[rows] - weight, 0, atol=1e-4 * (1 + abs(weight).max()))
            continue
        left = reference.goes_left(
            own[0][:, tree.feature[node]], tree.threshold[node], tree.missing_left[node]
        )
        pending += [
            (tree.left[node], depth + 1, rows[left]),
            (tree.left[node] + 1, depth + 1, rows[~left]),
        ]


@pytest.mark.parametrize("name", ["numba", "xla", "gpu"])
@pytest.mark.parametrize("is_full", [False, True])
def test_every_node_is_the_greedy_choice(rng, name, is_full):
    X, g = reference.table(300, 3)
    h = rng.random(300)
    if is_full:
        g, h = np.c_[g, rng.normal(size=300)], h[:, None, None] * np.array([[2, 1], [1, 2]])
    rules = dict(reg_lambda=0.5, min_child_weight=2.0, gamma=0.1)
    with jaxobj.use_kernel(name):
        assert_greedy(jaxobj.grow_tree(X, g, h, max_depth=4, **rules), X, g, h, **rules)


@given(
    X=arrays(np.float32, (10, 2), elements=st.sampled_from([np.nan, -np.inf, 0, 1, 2, np.inf])),
    g=arrays(np.float32, 10, elements=st.floats(-4, 4, width=16)),
    h=arrays(np.float32, 10, elements=st.floats(0.25, 4, width=32)),
)
def test_deep_trees_on_a_few_awkward_rows(kernel, X, g, h):
    rules = dict(reg_lambda=0.0, min_child_weight=0.0)
    assert_greedy(jaxobj.grow_tree(X, g, h, max_depth=7, **rules), X, g, h, **rules)


def test_subtraction_never_leaves_an_empty_leaf(rng, kernel):
    X = rng.integers(0, 3, (100_000, 4)).astype(np.float32)
    X[:, 1] = X[:, 0]
    h = rng.lognormal(0, 3, len(X))
    tree = jaxobj.grow_tree(
        X, h * rng.normal(size=len(X)), h, max_depth=10, reg_lambda=0, min_child_weight=0
    )
    assert np.sum(~tree.is_leaf) + 1 == len(np.unique(tree.predict(X))) == 27


def test_categories_with_thousands_of_levels(rng, kernel):
    effect, codes = rng.choice([-1.0, 1.0], 3000), np.tile(np.arange(3000), 2)
    X = np.c_[rng.random(6000), codes % 3, codes]
    tree = jaxobj.grow_tree(
        X, -effect[codes], np.ones(6000), categorical=[1, 2], max_depth=2, reg_lambda=0
    )
    assert_array_equal(tree.predict(X), effect[codes])
    unseen = tree.predict([[0.5, 0, code] for code in (np.nan, 3000, 10**6, -1)])
    assert len(set(unseen.tolist())) == 1


def test_repr_reads_as_rules():
    tree = jaxobj.grow_tree([[1], [2], [np.nan]], [1, -1, 1], [1, 1, 1], max_depth=1, reg_lambda=0)
    assert repr(tree) == "x0 < 1.5 or missing  (gain 1.333)\n  yes: -1.\n  no: 1."


def test_a_request_that_cannot_fit_is_refused(rng):
    X = rng.random((2**17, 200), np.float32)
    with pytest.raises(MemoryError, match="Lower `max_depth` or `max_bins`"):
        jaxobj.grow_tree(X, X[:, :100], X[:, :100], max_depth=24)
