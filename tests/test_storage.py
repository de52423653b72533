import io
import json
import os
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxobj
from jaxobj.data.features import match_features, with_new_categories

FIXTURES = Path(__file__).parent / "fixtures"
SAVED = FIXTURES / "format-1.npz"
TABLE = pd.DataFrame({
    "size": np.r_[np.nan, np.arange(59) % 7],
    "town": ["Åre", "Bath", "Cork"] * 20,
    "time": 1_700_000_000 + np.arange(60),
})  # fmt: skip
LABELS = np.arange(60) % 3 * 4 + np.arange(60) % 7 + 5.0 * (np.arange(60) > 30)
# `format-1-kinds` and `format-2` were fitted to this, with "place" and "day" as categories.
KINDS = pd.DataFrame({
    "place": [48.856610, 48.856611, 0.1] * 20,
    "day": pd.to_datetime(["2024-01-02", "2024-03-04"] * 30),
    "seen": pd.date_range("2024-01-01", periods=60, tz="UTC"),
    "wait": pd.to_timedelta(np.arange(60) % 7, unit="h"),
})  # fmt: skip


def train(objective):
    return jaxobj.fit(
        objective,
        TABLE,
        LABELS,
        rounds=4,
        max_depth=3,
        learning_rate=0.5,
        validation=(TABLE, LABELS),
    )


def test_a_format_1_model_opens_whole():
    model, expected = jaxobj.load(SAVED), json.loads((FIXTURES / "format-1.json").read_text())
    assert_allclose(model.predict(TABLE), expected["predictions"], rtol=1e-6)
    assert_allclose(model.history.validation, expected["validation"], rtol=1e-6)
    assert (model.feature_names, model.step, model.best_round) == (tuple(TABLE), "search", 4)
    assert_allclose(model.objective.params["tau"], [0.25, 0.75])


def predictions(name):
    return json.loads((FIXTURES / f"{name}.json").read_text())["predictions"]


def test_a_format_1_model_reads_columns_as_it_was_trained_to(tmp_path):
    model = jaxobj.load(FIXTURES / "format-1-kinds.npz")
    model.save(tmp_path / "model")
    schema = jaxobj.load(tmp_path / "model").trees.schema
    assert schema == model.trees.schema == with_new_categories(KINDS, schema)
    assert set(schema.kinds) == {"unknown"}
    assert_array_equal(match_features(KINDS[:3], schema)[:, 0], [1, 1, 0])
    for table in (KINDS, KINDS.assign(seen=KINDS.seen.dt.as_unit("us").astype("int64"))):
        assert_allclose(model.predict(table), predictions("format-1-kinds"), rtol=1e-6)


def test_a_format_1_model_takes_its_training_rows_binned():
    model = jaxobj.load(SAVED)
    assert_allclose(model.predict(jaxobj.bin_features(TABLE)), predictions("format-1"), rtol=1e-6)


def test_a_format_2_model_opens_whole():
    model = jaxobj.load(FIXTURES / "format-2.npz")
    assert_allclose(model.predict(KINDS), predictions("format-2"), rtol=1e-6)
    assert model.trees.schema.kinds == ("number", "datetime", "zoned", "duration")
    assert_array_equal(match_features(KINDS[:3], model.trees.schema)[:, 0], [1, 2, 0])
    with pytest.raises(TypeError, match="'wait' held durations"):
        model.predict(KINDS.assign(wait=1))


def test_a_format_2_model_with_a_tree_for_each_class_opens_whole():
    model = jaxobj.load(FIXTURES / "format-2-classes.npz")
    assert (model.trees.by_output, model.trained_on) == (True, "sparse")
    assert_allclose(model.predict(np.eye(3)), predictions("format-2-classes"), rtol=1e-6)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666, 0o444], ids=oct)
def test_saving_over_a_file_keeps_its_mode(tmp_path, monkeypatch, mode):
    model, path, modes = jaxobj.load(SAVED), tmp_path / "model", []
    model.save(path)
    (tmp_path / "plain").touch()
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode
    path.chmod(mode)
    monkeypatch.setattr(os, "fsync", lambda draft: modes.append(os.fstat(draft).st_mode & 0o777))
    model.save(path)
    assert (modes, path.stat().st_mode & 0o777) == ([0o600], mode)


def test_a_round_trip_keeps_every_array(tmp_path):
    model = train(jaxobj.losses.tweedie.with_params(power=1.2))
    model.save(tmp_path / "model")
    loaded = jaxobj.load(tmp_path / "model")
    jax.tree.map(assert_array_equal, loaded, model)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_custom_link_needs_its_objective(tmp_path):
    objective = jaxobj.objective(lambda m, y: jnp.exp(m) - y * m, link=jnp.exp)
    model = train(objective)
    model.save(tmp_path / "model")
    assert_array_equal(jaxobj.load(tmp_path / "model").margin(TABLE), model.margin(TABLE))
    assert_array_equal(
        jaxobj.load(tmp_path / "model", objective=objective).predict(TABLE), model.predict(TABLE)
    )
    with pytest.raises(ValueError, match="Pass `objective=`"):
        jaxobj.load(tmp_path / "model").predict(TABLE)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(file, **arrays):
        file.write(b"half")
        raise OSError("No space left on device")

    (tmp_path / "model").write_bytes(b"old")
    monkeypatch.setattr(np, "savez", full_disk)
    with pytest.raises(OSError, match="No space"):
        jaxobj.load(SAVED).save(tmp_path / "model")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


SCHEMA = json.loads(np.load(SAVED)["header"].tobytes())["schema"]


def edited(path, header=(), **arrays):
    contents = dict(np.load(SAVED))
    fields = json.loads(contents["header"].tobytes()) | dict(header)
    contents["header"] = np.frombuffer(json.dumps(fields).encode(), np.uint8)
    np.savez(
        path,
        **contents | {f"trees.{k}": edit(contents[f"trees.{k}"]) for k, edit in arrays.items()},
    )
    return path


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        (dict(header={"version": 3}), "has format 3.*Upgrade"),
        (dict(header={"version": 0}), "format does not exist"),
        (dict(header={"version": 2, "schema": SCHEMA | {"kinds": ["number"]}}), "disagree"),
        (dict(header={"version": 2, "schema": SCHEMA | {"kinds": ["?"] * 3}}), "kind is unknown"),
        (dict(header={"format": "other"}), "not a jaxobj model"),
        (dict(header={"depth": 10**9}), "depth"),
        (dict(header={"depth": 1}), "deeper"),
        (dict(left=lambda x: x + 10**6), "`left` must be the node itself"),
        (dict(left=lambda x: x * 0), "`left` must be the node itself"),
        (dict(feature=lambda x: x - 1), "`feature` must be from 0"),
        (dict(threshold=lambda x: x[:, :2]), "`threshold` has shape"),
        (dict(value=lambda x: x * np.nan), "not finite"),
        (dict(value=lambda x: x.astype(object)), "does not hold numbers"),
    ],
)
def test_edited_files_are_refused(tmp_path, edits, message):
    with pytest.raises(ValueError, match=message):
        jaxobj.load(edited(tmp_path / "model.npz", **edits))


def test_files_that_claim_more_than_they_hold_are_refused_without_allocating(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, dict(descr="<f4", fortran_order=False, shape=(10**13,))
    )
    for contents, method in (
        (header.getvalue(), zipfile.ZIP_STORED),
        (bytes(10**7), zipfile.ZIP_DEFLATED),
    ):
        with zipfile.ZipFile(tmp_path / "model", "w", method) as archive:
            archive.writestr("header.npy", contents)
        with pytest.raises(ValueError, match=r"cut short|claims too much"):
            jaxobj.load(tmp_path / "model")


def test_damaged_files_are_refused_or_unharmed(tmp_path, rng):
    original, expected = SAVED.read_bytes(), jaxobj.load(SAVED).predict(TABLE)
    for at in rng.integers(0, len(original), 150):
        (tmp_path / "cut").write_bytes(original[:at])
        with pytest.raises(ValueError, match="damaged"):
            jaxobj.load(tmp_path / "cut")
        (tmp_path / "flipped").write_bytes(
            original[:at] + bytes([original[at] ^ 255]) + original[at + 1 :]
        )
        try:
            model = jaxobj.load(tmp_path / "flipped")
        except ValueError:
            continue
        assert_array_equal(model.predict(TABLE), expected)


def test_a_built_ins_function_in_another_kind_of_loss_is_not_saved_as_the_built_in(tmp_path):
    loss = jaxobj.pairwise(jaxobj.losses.pairwise_logistic, ndcg=True)
    tree = jaxobj.grow_tree(np.arange(8.0)[:, None], np.arange(8.0), np.ones(8), max_depth=1)
    jaxobj.Model.from_trees([tree], objective=loss).save(tmp_path / "model.npz")
    assert jaxobj.load(tmp_path / "model.npz").objective is None
