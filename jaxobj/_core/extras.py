"""Importing an optional package on first use."""

import importlib
from types import ModuleType

from jaxobj._core.process import uninterrupted

_PACKAGES = {"sklearn": "scikit-learn"}
_EXTRAS = {"matplotlib": "plot"}


@uninterrupted()
def require(module: str) -> ModuleType:
    """The module, or an error with the command that installs it."""
    root = module.partition(".")[0]
    try:
        importlib.import_module(root)
    except ModuleNotFoundError as error:
        if error.name != root:
            raise
        package = _PACKAGES.get(root, root)
        raise ModuleNotFoundError(
            f"This needs {package}. Run `pip install {package}`, or "
            f'`pip install ".[{_EXTRAS.get(root, root)}]"` in a checkout of jaxobj.',
            name=root,
        ) from None
    return importlib.import_module(module)
