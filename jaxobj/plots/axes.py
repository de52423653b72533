"""What all the plots need."""

from typing import Any

from jaxobj._core.extras import require

_LABEL_WIDTH = 40  # in characters


def new_axes(columns: int = 1, size: tuple[float, float] = (6.4, 4.0)) -> Any:
    pyplot = require("matplotlib.pyplot")
    return pyplot.subplots(1, columns, figsize=size, layout="constrained")[1]


def plain_text(name: object) -> str:
    """A user's text, on one line, which Matplotlib will not read as a formula."""
    text = " ".join(str(name).split())
    return (text if len(text) <= _LABEL_WIDTH else f"{text[:_LABEL_WIDTH]}…").replace("$", r"\$")
