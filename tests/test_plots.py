import dataclasses

import forests
import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from scipy import sparse
from test_storage import FIXTURES, KINDS, TABLE

import jaxobj
from jaxobj import plots

matplotlib.use("agg")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PRICE = r"_price $\oops$"  # a formula that does not parse, and a label that legends hide


@pytest.fixture(autouse=True)
def drawn():
    yield
    for number in pyplot.get_fignums():
        pyplot.figure(number).canvas.draw()
    pyplot.close("all")


@pytest.fixture(scope="module")
def model():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"shop": rng.choice(["$a^$", "b", "c"], 300), PRICE: rng.normal(size=300)})
    y = 3 * (X[PRICE] > 0) + (X.shop == "$a^$") + rng.normal(size=300) / 2
    options = {"rounds": 12, "max_depth": 3, "learning_rate": 0.5}
    return jaxobj.fit("squared_error", X[:200], y[:200], validation=(X[200:], y[200:]), **options)


def test_a_loss_is_drawn_with_its_derivatives():
    axes = plots.loss("poisson", 20.0)
    margin = axes[0].lines[-1].get_xdata()
    np.testing.assert_allclose(np.median(margin), np.log(20), rtol=1e-4)
    np.testing.assert_allclose(axes[1].lines[-1].get_ydata(), np.exp(margin) - 20, atol=1e-3)
    np.testing.assert_allclose(axes[2].lines[-1].get_ydata(), np.exp(margin), rtol=1e-5)


def test_a_loss_without_a_minimum_is_drawn_around_its_start():
    margin = plots.loss("logistic", 1.0)[0].lines[-1].get_xdata()
    assert (margin.min(), margin.max()) == (-4, 4)


def test_one_of_several_outputs_moves():
    line = plots.loss("squared_error", [1.0, 50.0], output=1, margins=[48, 51])[1].lines[-1]
    np.testing.assert_allclose(line.get_xydata(), [[48, -2], [51, 1]], atol=1e-4)


def test_gains_show_the_best_feature_and_mark_its_best_split():
    X = np.stack([np.arange(8) % 2, np.arange(8)], axis=1)
    candidates = jaxobj.split_gains(X, np.where(X[:, 1] < 3, -1.0, 1.0), np.ones(8))
    ax = plots.gains(candidates, names=["parity", PRICE])
    (line,) = ax.lines
    np.testing.assert_array_equal(line.get_xdata(), np.arange(7) + 0.5)
    assert line.get_xdata()[line.get_markevery()] == [2.5]
    assert ax.get_legend().get_texts()[0].get_text() == r"_price \$\oops\$"


def test_a_tree_shows_its_conditions_and_leaves(model):
    tree = model.trees[0]
    texts = [" ".join(text.get_text().split()) for text in plots.tree(tree).texts]
    assert f"{tree.condition(0)} gain {tree.gain[0]:.3g}" in texts
    assert texts.count("yes") == texts.count("no") == np.sum(~tree.is_leaf)
    assert f"{tree.value[tree.left[~tree.is_leaf].max()]:.4g}" in texts
    assert [text.get_text() for text in plots.tree(tree, max_depth=1).texts].count("…") == 2


def test_learning_curves_mark_the_best_round(model):
    training, validation, best = plots.learning_curves(model).lines
    np.testing.assert_array_equal(training.get_ydata(), model.history.train)
    assert validation.get_xdata()[np.argmin(validation.get_ydata())] == best.get_xdata()[0]
    unscored = dataclasses.replace(model.history, validation=None)
    assert len(plots.learning_curves(dataclasses.replace(model, history=unscored)).lines) == 1


def test_importances_are_sorted_on_the_axes_given(model):
    _, ax = pyplot.subplots()
    assert plots.importances(model, ax=ax) is ax
    assert [label.get_text() for label in ax.get_yticklabels()] == [r"_price \$\oops\$", "shop"]
    np.testing.assert_allclose([bar.get_width() for bar in ax.patches], model.importances()[::-1])


def test_bad_input_is_named(model):
    with pytest.raises(TypeError, match=r"model\.trees\[0\]"):
        plots.tree(model)
    with pytest.raises(ValueError, match="couples rows"):
        plots.loss("cox", {"time": 1.0, "event": 1})


@pytest.fixture(scope="module")
def rows():
    return pd.DataFrame({"shop": ["b", "$a^$", "$a^$", "new"], PRICE: [-1.0, 2.0, np.nan, 0.5]})


def test_one_rows_contributions_are_bars_named_with_their_values(model, rows):
    ax = plots.contributions(model, rows.iloc[1])
    labels = [label.get_text() for label in ax.get_yticklabels()]
    assert labels == [r"_price \$\oops\$ = 2", r"shop = \$a^\$"]
    expected = model.contributions(rows)[1]
    np.testing.assert_allclose([bar.get_width() for bar in ax.patches], expected[1::-1], rtol=1e-6)
    assert f"total {model.margin(rows)[1]:.4g}" in ax.get_xlabel()


def test_many_rows_contributions_are_dots_coloured_by_rank(model, rows):
    (dots,) = plots.contributions(model, rows, top=1).collections
    np.testing.assert_allclose(dots.get_offsets()[:, 0], model.contributions(rows)[:, 1], rtol=1e-6)
    np.testing.assert_allclose(dots.get_array().filled(-1), [1 / 6, 5 / 6, -1, 1 / 2])


def test_partial_dependence_is_the_mean_margin_with_one_column_set(model, rows):
    (line,) = plots.partial_dependence(model, rows, PRICE).lines
    expected = [[x, model.margin(rows.assign(**{PRICE: x})).mean()] for x in (-1, 0.5, 2)]
    np.testing.assert_allclose(line.get_xydata(), expected, rtol=1e-5)
    ax = plots.partial_dependence(model, rows, "shop")
    assert [label.get_text() for label in ax.get_yticklabels()] == [r"\$a^\$", "b"]
    expected = [model.margin(rows.assign(shop=shop)).mean() for shop in ("$a^$", "b")]
    np.testing.assert_allclose(ax.lines[0].get_xdata(), expected, rtol=1e-5)


def test_dates_and_one_of_several_outputs_are_drawn():
    model = jaxobj.load(FIXTURES / "format-1.npz")
    ax = plots.partial_dependence(model, TABLE, "time", points=2, output=1)
    ends = TABLE.time.iloc[[0, -1]]
    expected = [[x, model.margin(TABLE.assign(time=x))[:, 1].mean()] for x in ends]
    np.testing.assert_allclose(ax.lines[0].get_xydata(), expected, rtol=1e-6)
    model = jaxobj.load(FIXTURES / "format-2.npz")
    days = plots.partial_dependence(model, KINDS, "seen", points=2).lines[0].get_xdata()
    np.testing.assert_array_equal(days, np.array(["2024-01-01", "2024-02-29"], "M8[us]"))
    labels = [
        label.get_text() for label in plots.contributions(model, KINDS[1:2]).get_yticklabels()
    ]
    assert {"seen = 2024-01-02 00:00:00 UTC", "wait = 1:00:00"} <= set(labels)


def test_sparse_rows_are_drawn_as_dense_ones(rng):
    model, X = forests.model(rng), rng.integers(0, 3, (30, forests.FEATURES))
    dense, found = (plots.contributions(model, x, most_rows=8) for x in (X, sparse.csr_array(X)))
    np.testing.assert_array_equal(*(ax.collections[0].get_offsets() for ax in (dense, found)))


def test_what_cannot_be_explained_is_named(model, rows):
    with pytest.raises(ValueError, match="not a column"):
        plots.partial_dependence(model, rows, "price")
    with pytest.raises(ValueError, match="nothing to vary"):
        plots.partial_dependence(model, rows[3:], "shop")
    with pytest.raises(ValueError, match="`output` must be from 0 to 0"):
        plots.contributions(model, rows, output=1)
    with pytest.raises(ValueError, match="no rows"):
        plots.contributions(model, rows[:0])
    with pytest.raises(TypeError, match="raw rows"):
        plots.contributions(model, jaxobj.bin_features(rows))
