"""A model as one file: NumPy's `.npz`, uncompressed, with a JSON header and no pickle."""

import contextlib
import dataclasses
import json
import math
import os
import shutil
import uuid
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any, BinaryIO, get_args

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxobj import losses
from jaxobj._core.arrays import float_type
from jaxobj._core.status import fine
from jaxobj.boosting.ensemble import Ensemble, History, Input
from jaxobj.data.kinds import Kind
from jaxobj.data.schema import Schema
from jaxobj.objectives.objective import Objective, unwrapped
from jaxobj.steps.rule import STEPS
from jaxobj.trees.limits import MAX_LEAVES
from jaxobj.trees.tree import NODE_FIELDS, Tree

FORMAT_VERSION = 2


def _describe(objective: Objective | None) -> dict[str, object] | None:
    """A built-in objective as data. Any other is code, which a file does not hold."""
    original = objective and losses.original_of(unwrapped(objective))
    if objective is None or original is None or objective.link != original.link:
        return None
    options = {"hessian": objective.hessian, "start": objective.start}
    if isinstance(objective.outputs, int):
        options["outputs"] = objective.outputs  # type: ignore[assignment]
    params = {name: np.asarray(value).tolist() for name, value in objective.params.items()}
    return {"name": objective.name, "params": params, "options": options}


def _copy_permissions(target: Path, draft: Path) -> None:
    # There may be no target, and not every user or file system can set these.
    with contextlib.suppress(OSError):
        if hasattr(os, "chown"):
            os.chown(draft, -1, target.stat().st_gid)
    with contextlib.suppress(OSError):
        shutil.copymode(target, draft)


def write(model: Ensemble, path: str | os.PathLike[str]) -> None:
    model.require_single("save")
    model.status.check()
    model = jax.device_get(model)
    history = dict(vars(model.history))
    by_name = {"metrics": history.pop("metrics"), "learnt": model.learnt}
    header = {
        "format": "jaxobj",
        "version": FORMAT_VERSION,
        "objective": _describe(model.objective),
        "has_link": model.has_link,
        "trained_on": model.trained_on,
        "depth": model.trees.depth,
        "best_round": int(model.best_round),
        "schema": dataclasses.asdict(model.trees.schema),
        **{part: list(named) for part, named in by_name.items()},
    }
    arrays = {
        "header": np.frombuffer(json.dumps(header).encode(), np.uint8),
        "intercept": model.intercept,
        **{f"trees.{name}": getattr(model.trees, name) for name in NODE_FIELDS},
        **{f"history.{name}": value for name, value in history.items()},
        **{
            f"{part}.{index}": value
            for part, named in by_name.items()
            for index, value in enumerate(named.values())
        },
    }
    target = Path(path).resolve()
    target.parent.resolve(strict=True)  # so that an error names the folder, and not the draft
    draft = target.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        draft.touch(0o600 if target.exists() else 0o666)  # private until it has the target's mode
        with open(draft, "wb") as file:
            np.savez(file, **{name: value for name, value in arrays.items() if value is not None})
            file.flush()
            os.fsync(file.fileno())
        _copy_permissions(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _require(condition: ArrayLike, problem: str) -> None:
    if not np.all(condition):
        raise ValueError(problem)


def _read_arrays(file: BinaryIO) -> dict[str, np.ndarray]:
    """Every array, once it is clear that they take no more memory than the file's size."""
    arrays = {}
    with zipfile.ZipFile(file) as archive:
        claimed = sum(entry.file_size for entry in archive.infolist())
        _require(claimed <= os.fstat(file.fileno()).st_size, "it is compressed, or claims too much")
        for entry in archive.infolist():
            with archive.open(entry) as member:
                _require(
                    np.lib.format.read_magic(member) == (1, 0), "an array has a foreign header"
                )
                shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(member)
                _require(dtype.kind in "biuf", "an array does not hold numbers")
                flat = np.frombuffer(member.read(), dtype)
            _require(flat.size == math.prod(shape), "an array is cut short")
            arrays[entry.filename.removesuffix(".npy")] = flat.reshape(
                shape, order="F" if is_fortran else "C"
            )
    return arrays


def _read_schema(fields: dict[str, Any]) -> Schema:
    names = None if fields["names"] is None else tuple(map(str, fields["names"]))
    levels = tuple(None if own is None else tuple(own) for own in fields["levels"])
    kinds = tuple(fields["kinds"])
    flags = tuple(map(bool, fields["categorical"]))
    schema = Schema(names, flags, levels, tuple(fields["origins"]), kinds)
    hash(schema)
    _require(set(kinds) <= set(get_args(Kind.__value__)), "a column's kind is unknown")
    sizes = {len(own) for own in (names, flags, levels, schema.origins, kinds) if own is not None}
    _require(
        len(sizes) == 1 and np.isfinite(np.asarray(schema.origins, float)), "the columns disagree"
    )
    return schema


def _check_trees(trees: Tree, shape: tuple[int, ...]) -> None:
    """Kernels follow these indices without looking, so nothing may point outside its array."""
    _require(type(trees.depth) is int and 1 <= trees.depth < MAX_LEAVES, "the depth is impossible")
    trees.check()
    _require(
        len(trees.stack_shape) == 1 and trees.margin_shape == shape, "the trees have a wrong form"
    )
    _require(np.isfinite(trees.value), "a leaf is not finite")


def _in_working_precision(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind != "f":
        return array
    if array.dtype.itemsize > float_type().itemsize:
        raise _Unusable("was trained in float64. Enable `jax_enable_x64` to load it whole.")
    return array.astype(float_type())


class _Unusable(Exception):
    """The file is sound, but not for this program."""


def _read_header(array: np.ndarray) -> dict[str, Any]:
    """The header, brought up to the current format."""
    header = json.loads(array.tobytes())
    _require(header["format"] == "jaxobj", "its header is foreign")
    version = header["version"]
    _require(type(version) is int and version >= 1, "its format does not exist")
    if version > FORMAT_VERSION:
        raise _Unusable(f"has format {version}, newer than {FORMAT_VERSION}. Upgrade jaxobj.")
    if version == 1:
        header["schema"]["kinds"] = ["unknown"] * len(header["schema"]["categorical"])
    return {"trained_on": "dense", "metrics": [], "learnt": []} | header


def _read_model(file: BinaryIO) -> Ensemble:
    arrays: dict[str, Any] = _read_arrays(file)
    header = _read_header(arrays.pop("header"))
    arrays = {name: _in_working_precision(array) for name, array in arrays.items()}

    def part(prefix: str) -> dict[str, Any]:
        return {k.removeprefix(prefix): v for k, v in arrays.items() if k.startswith(prefix)}

    def by_name(part: str) -> dict[str, Any]:
        return {str(x): arrays[f"{part}.{index}"] for index, x in enumerate(header[part])}

    intercept = arrays["intercept"]
    _require(
        intercept.ndim < 2
        and intercept.size
        and intercept.dtype.kind == "f"
        and np.isfinite(intercept).all(),
        "the intercept is unusable",
    )
    schema, by_output = _read_schema(header["schema"]), arrays["trees.left"].ndim == 3
    trees = Tree(**part("trees."), depth=header["depth"], schema=schema, by_output=by_output)
    _check_trees(trees, intercept.shape)
    history = History(
        arrays["history.train"],
        arrays.get("history.validation"),
        arrays["history.step"],
        OrderedDict(by_name("metrics")),
    )
    _require(
        {x.shape for x in jax.tree.leaves(history)} == {(len(history.train),)},
        "the history is ragged",
    )
    _require(
        0 <= header["best_round"] <= len(trees.left) <= len(history.train), "the rounds disagree"
    )
    _require(np.isin(history.step, range(len(STEPS))), "a step is unknown")
    objective = None
    if described := header["objective"]:
        objective = losses.as_objective(str(described["name"])).with_params(**described["params"])
        objective = objective.with_options(**described["options"])
    trained_on = header["trained_on"]
    _require(trained_on in get_args(Input.__value__), "its kind of input is unknown")
    best_round: Any = np.int32(header["best_round"])
    return Ensemble(
        objective,
        intercept,
        trees,
        history,
        best_round,
        fine(),
        bool(header["has_link"]),
        by_name("learnt"),
        trained_on,
    )


def read(path: str | os.PathLike[str]) -> Ensemble:
    with open(path, "rb") as file:
        try:
            return jax.device_put(_read_model(file))
        except _Unusable as error:
            raise ValueError(f"The model in {path} {error}") from None
        except Exception as error:  # a damaged file can fail anywhere in zip, NumPy or JSON
            raise ValueError(f"{path} is not a jaxobj model, or is damaged: {error}") from error
