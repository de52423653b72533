import dataclasses

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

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
