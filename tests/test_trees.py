import dataclasses

import jax
import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal

import jaxobj
from jaxobj.trees.tree import NODE_FIELDS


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


X_SMALL, Y_SMALL = reference.table(40, 3)


def small_tree(g=Y_SMALL):
    return jaxobj.grow_tree(X_SMALL, g, np.ones(g.shape), max_depth=3)


def as_model(tree):
    trees = jax.tree.map(lambda x: x[None], dataclasses.replace(tree, status=None))
    history = jaxobj.History(np.zeros(1), None, np.zeros(1, int))
    return jaxobj.Model(None, np.float32(0), trees, history, np.int32(1), tree.status, False)


@pytest.mark.parametrize("outputs", [(), (2,)])
def test_stacked_trees_give_a_row_of_results_each(rng, outputs):
    trees = [small_tree(g) for g in rng.normal(size=(4, 40))]
    trees = [dataclasses.replace(tree, value=rng.normal(size=(15, *outputs))) for tree in trees]
    expected = np.array([tree.predict(X_SMALL) for tree in trees])
    stack = jax.tree.map(lambda *xs: np.stack(xs), *trees)
    assert_array_equal(stack.predict(X_SMALL), expected)
    assert stack[:0].predict(X_SMALL).shape == (0, 40, *outputs)
    square = jax.tree.map(lambda x: x.reshape(2, 2, *x.shape[1:]), stack)
    found = jax.jit(jaxobj.Tree.predict)(square, X_SMALL)
    assert_array_equal(found, expected.reshape(2, 2, 40, *outputs))


WRONG_ROOTS = [
    ("feature", -1, "`feature` must be from 0 to 2"),
    ("feature", 3, "`feature` must be from 0 to 2"),
    ("left", 2**31 - 1, "`left` must be"),
    ("left", -(2**31), "`left` must be"),
    ("left", 14, "`left` must be"),  # the last node, which has no sibling
    ("left", 0, "A leaf needs a `threshold` of NaN"),
]


def with_root(tree, name, value):
    return dataclasses.replace(tree, **{name: getattr(tree, name).at[0].set(value)})


@pytest.mark.parametrize(("name", "value", "message"), WRONG_ROOTS)
def test_a_wrong_index_is_refused(name, value, message, tmp_path):
    tree = with_root(small_tree(), name, value)
    model = as_model(tree)
    for call in (tree.predict, jax.jit(lambda X: tree.predict(X)), model.predict):
        with pytest.raises(ValueError, match=f"Node 0 .*{message}"):
            call(X_SMALL)
    with pytest.raises(ValueError, match=message):
        model.save(tmp_path / "model")
    with pytest.raises(ValueError, match=message):
        jaxobj.fit("squared_error", X_SMALL, Y_SMALL, init=model)
    assert message in repr(tree)


@pytest.mark.parametrize("name", ["numba", "xla", "gpu"])
@pytest.mark.parametrize("rows", [1, 40])
def test_a_wrong_index_that_is_traced_gives_nan(name, rows):
    tree, X, predict = small_tree(), X_SMALL[:rows], jax.jit(jaxobj.Tree.predict)
    expected = tree.predict(X)
    with jaxobj.use_kernel(name):
        assert_array_equal(predict(tree, X), expected)
        for field, value, _ in WRONG_ROOTS:
            assert np.isnan(predict(with_root(tree, field, value), X)).all()
        assert np.isnan(predict(dataclasses.replace(tree, depth=1), X)).all()


@pytest.mark.parametrize("name", NODE_FIELDS)
def test_a_short_or_mistyped_field_is_refused_even_under_jit(name):
    tree = small_tree()
    short = dataclasses.replace(tree, **{name: getattr(tree, name)[:3]})
    mistyped = dataclasses.replace(tree, **{name: getattr(tree, name).astype(np.int8)})
    for predict in (jaxobj.Tree.predict, jax.jit(jaxobj.Tree.predict)):
        with pytest.raises(ValueError, match=f"`{name}` has .*one entry for each node"):
            predict(short, X_SMALL)
        with pytest.raises(TypeError, match=f"`{name}` must be an array of"):
            predict(mistyped, X_SMALL)


def test_a_depth_or_outputs_that_disagree_are_refused():
    tree = small_tree()
    with pytest.raises(ValueError, match="deeper than its `depth` of 2"):
        dataclasses.replace(tree, depth=2).predict(X_SMALL)
    with pytest.raises(ValueError, match="shape of its `intercept`"):
        as_model(dataclasses.replace(tree, value=tree.value[:, None])).predict(X_SMALL)


def test_a_tree_is_checked_once_unless_it_can_change(monkeypatch):
    tree = small_tree()
    changing = jax.tree.map(np.array, tree)
    assert_array_equal(changing.predict(X_SMALL), tree.predict(X_SMALL))
    changing.feature[0] = -1
    with pytest.raises(ValueError, match="`feature`"):
        changing.predict(X_SMALL)
    monkeypatch.setattr("jaxobj.trees.tree.require_sound", None)
    tree.predict(X_SMALL)


def test_an_empty_batch_of_trees_and_a_misspelt_option():
    binned = jaxobj.bin_features(np.arange(8.0)[:, None])
    grow = jax.vmap(lambda g: jaxobj.grow_tree(binned, g, np.ones(8), max_depth=1))
    assert grow(np.zeros((0, 8))).value.shape == (0, 3)
    with pytest.raises(TypeError, match=r"'max_dept'.*max_depth"):
        jaxobj.grow_tree(binned, np.ones(8), np.ones(8), max_dept=1)
