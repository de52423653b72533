"""What is compiled again, what is not, and what is kept."""

import dataclasses
import functools
import gc
import operator
import threading
import types
from collections import deque

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import cross_val_score

import jaxobj
from jaxobj._core import padding, programs
from jaxobj._core.programs import program
from jaxobj.sklearn import BoostedRegressor

X, y = reference.table()
SHIFT = 0.0
settings = types.ModuleType("settings")


def shifted(margin, y):
    return (margin - y - SHIFT) ** 2 / 2


def set_shift(value):
    global SHIFT
    SHIFT = value


@pytest.fixture(autouse=True)
def no_shift():
    set_shift(0.0)


def fit(loss, X=X, y=y, rounds=3, max_depth=2, **options):
    return jaxobj.fit(loss, X, y, rounds=rounds, max_depth=max_depth, **options)


def changeable_losses():
    """Each is `shifted`, with a way to set its shift."""

    @dataclasses.dataclass
    class Loss:
        shift: float = 0.0

        def __call__(self, margin, y):
            return (margin - y - self.shift) ** 2 / 2

    class Constants:
        shift = 0.0

    @jax.custom_jvp
    def square(x):
        return x**2 / 2

    def set_cell(value):
        nonlocal cell
        cell = value

    def setter(owner):
        return functools.partial(setattr, owner, "shift")

    class Forgetful:
        def __getstate__(self):
            return {}

    @functools.wraps(jnp.square)
    def disguised(x):
        return shifted(x, 0)

    square.defjvp(lambda x, dx: (square(*x), (x[0] - SHIFT) * dx[0]))
    cell, options, small, large = 0.0, {}, np.zeros(2), np.zeros(10**5)
    own, bound, locked = Loss(), Loss(), types.SimpleNamespace(lock=threading.Lock())
    forgetful, cached, read = Forgetful(), functools.cache(lambda: {}), operator.attrgetter("shift")
    behind = types.SimpleNamespace(lock=locked, table=pd.DataFrame(X), array=np.zeros(7))
    jitted = jax.jit(shifted)
    return {
        "cond": (lambda m, y: jax.lax.cond(m > 0, shifted, shifted, m, y), set_shift),
        "checkpoint": (jax.checkpoint(shifted), set_shift),
        "jit": (lambda m, y: jitted(m, y), set_shift),
        "wraps": (lambda m, y: disguised(m - y), set_shift),
        "cache": (lambda m, y: shifted(m - cached()["a"], y), lambda x: cached().update(a=x)),
        "state": (lambda m, y: shifted(m - forgetful.shift, y), setter(forgetful)),
        "getter": (lambda m, y: shifted(m - read(settings), y), setter(settings)),
        "far array": (lambda m, y: shifted(m - jnp.asarray(behind.array)[1], y), behind.array.fill),
        "global": (shifted, set_shift),
        "helper": (lambda m, y: shifted(m, y), set_shift),
        "objective": (jaxobj.objective(shifted), set_shift),
        "derivative": (lambda m, y: square(m - y), set_shift),
        "closure": (lambda m, y: shifted(m - cell, y), set_cell),
        "dict": (lambda m, y: shifted(m - options["a"], y), lambda x: options.update(a=x)),
        "array": (lambda m, y: shifted(m - jnp.mean(small), y), small.fill),
        "large array": (lambda m, y: shifted(m - jnp.asarray(large)[7], y), large.fill),
        "instance": (own, setter(own)),
        "method": (bound.__call__, setter(bound)),
        "class": (lambda m, y: shifted(m - Constants.shift, y), setter(Constants)),
        "module": (lambda m, y: shifted(m - settings.shift, y), setter(settings)),
        "no pickle": (lambda m, y: shifted(m - locked.shift, y), setter(locked)),
    }


@pytest.mark.parametrize("kind", changeable_losses())
def test_a_loss_is_never_stale(kind, compilations):
    loss, change = changeable_losses()[kind]
    for shift in (0.0, 2.0, 0.0):
        change(shift)
        compilations.clear()
        assert_allclose(jaxobj.compute_gradients(y, y, loss)["gradient"], -shift, atol=1e-6)
    assert not compilations or "array" in kind


def test_every_entry_point_sees_a_change():
    loss = jaxobj.objective(shifted, link=lambda margin: margin * SHIFT)
    for shift in (1.0, 3.0):
        set_shift(shift)
        model = fit(loss, validation=(X, y), metric=lambda margin, y: margin.mean() + SHIFT)
        assert_allclose([model.intercept, loss.intercept(y)], y.mean() + shift, rtol=1e-5)
        assert_allclose(model.predict(X), shift * model.margin(X), rtol=1e-6)
        assert_allclose(model.history.validation[-1], model.margin(X).mean() + shift, rtol=1e-5)
        assert_allclose(loss.loss(y, y), shift**2 / 2, rtol=1e-5)


def test_a_loss_is_differentiated_by_its_own_rule():
    def slope(factor):
        square = jax.custom_jvp(jnp.square)
        square.defjvp(lambda x, dx: (square(*x), factor * dx[0]))
        return jax.grad(jaxobj.objective(lambda m, y: square(m - y)).loss)(y, y).sum()

    assert_allclose([slope(3.0), slope(6.0)], [3, 6], rtol=1e-5)


def test_spare_trees_are_never_walked():
    model = fit("squared_error", rounds=50, validation=(X, -y), patience=5)
    assert model.rounds < len(model.history.train)
    for rounds in (len(model.history.train), jnp.int32(1000)):
        assert_array_equal(model.predict(X, rounds=rounds), model.predict(X))


@pytest.mark.parametrize("generator", ["threefry2x32", "rbg"])
def test_padding_does_not_change_the_rows_drawn(monkeypatch, generator):
    def trees(size):
        monkeypatch.setattr(padding, "_recent", deque([(0, X.shape[1], size)]))
        return fit("squared_error", subsample=0.5, key=jax.random.key(0, impl=generator)).trees

    with jax.threefry_partitionable(False):
        assert_array_equal(trees(768).value, trees(1280).value)


def test_a_step_sees_a_change():
    state = jaxobj.step(jaxobj.init(shifted, X, y, rounds=2, max_depth=1, learning_rate=1.0))
    set_shift(5.0)
    assert_allclose(jaxobj.step(state).margin.mean(), y.mean() + 5, rtol=0.02)


def test_a_loss_may_close_over_a_tracer():
    def slope(shift):
        return jaxobj.objective(lambda m, y: (m - y - shift) ** 2).derivatives(y, y)[0].mean()

    assert_allclose(jax.vmap(slope)(jnp.array([1.0, 2.0])), [-2, -4], rtol=1e-5)
    assert_allclose([jax.grad(slope)(x) for x in (1.0, 2.0)], -2, rtol=1e-5)


def test_the_same_loss_again_and_fewer_rows_compile_nothing(compilations):
    first = fit(lambda m, y: jax.nn.softplus(m - y) + jax.nn.softplus(y - m))
    compilations.clear()
    again = fit(lambda p, t: jax.nn.softplus(p - t) + jax.nn.softplus(t - p))
    fit(again.objective, X[:-2], y[:-2], sample_weight=np.arange(len(y) - 2))
    assert not compilations
    assert_array_equal(first.trees.value, again.trees.value)
    fit(again.objective, max_depth=9)
    assert len(compilations) == 1  # the start is kept


def test_folds_and_warm_starts_compile_nothing(compilations):
    estimator = BoostedRegressor(rounds=3, max_depth=2)
    estimator.fit(X, y).predict(X[:120])
    model = fit("squared_error", init=fit("squared_error"), rounds=1)
    compilations.clear()
    assert cross_val_score(estimator, X, y).min() > 0
    for _ in range(36):
        model = fit("squared_error", init=model, rounds=1)
    assert not compilations
    assert_allclose(model.predict(X), fit("squared_error", rounds=40).predict(X), atol=1e-5)


@pytest.mark.parametrize("loss", ["squared_error", "absolute"])
def test_padding_leaves_no_trace(monkeypatch, rng, loss):
    table = np.c_[X, rng.integers(0, 40, len(y))]
    labels = y + np.sin(table[:, -1])
    options = dict(categorical=[X.shape[1]], subsample=0.8, key=0, min_child_rows=5, rounds=10)
    models = []
    for size in (768, 1280):
        monkeypatch.setattr(padding, "_recent", deque([(0, table.shape[1], size)]))
        models.append(fit(loss, table, labels, validation=(table[:200], labels[:200]), **options))
    jax.tree.map(assert_array_equal, *models)
    monkeypatch.setattr(padding, "_MOST_ROWS", 0)
    assert_allclose(
        models[0].predict(table), fit(loss, table, labels, **options).predict(table), atol=1e-5
    )


def test_old_programs_are_freed():
    def live():
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    total, before = program(lambda x: x.sum(), most=4), live()
    assert [int(total(np.ones(size))) for size in range(20)] == list(range(20))
    assert live() <= before + 4


def test_all_programs_are_dropped_before_memory_maps_run_out(monkeypatch, tmp_path, compilations):
    for name, text in (("_MAPS", "\n" * 49), ("_MOST_MAPS", "100")):
        monkeypatch.setattr(programs, name, tmp_path / name)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(programs, "_maps_of_others", 0)
    monkeypatch.setattr(programs, "_caches", [])
    first, second = program(lambda x: x + 1), program(lambda x: x + 2)
    first(np.ones(1)), second(np.ones(1)), first(np.ones(1))
    assert len(compilations) == 2
    (tmp_path / "_MAPS").write_text("\n" * 51)
    second(np.ones(2)), first(np.ones(1)), second(np.ones(3)), first(np.ones(1))
    assert len(compilations) == 5  # once, since those maps turned out to be others'
