"""Figures with fixed margins. A layout engine, or pyplot, would cost more than the drawing itself."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import BytesIO
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.image import imread, imsave

BLUE = "#0b66b3"
ORANGE = "#d9730d"
GREY = "#7a828c"
DPI = 110

# In inches.
_WIDTH = 9.0
_RIGHT = 0.2
_BOTTOM = 0.55
_TOP = 0.65
_BETWEEN = 0.8
_TILE = (3.6, 3.1)
_TILE_DPI = 150
_STYLE: Any = {
    "text.parse_math": False,  # users' names may hold dollar signs
    "text.usetex": False,
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
    "font.size": 9.5,
    "axes.titlesize": 10,
    "axes.titley": 1.0,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "axes.formatter.use_mathtext": False,
    "legend.columnspacing": 1.0,
    "legend.handlelength": 1.5,
    "grid.color": "#e6e8eb",
    "lines.markersize": 5,
}


@contextmanager
def style() -> Iterator[None]:
    """Draw inside this block."""
    with rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the tables show what the font lacks
        yield


def panels(count: int, height: float = 3.3, left: float = 0.8, right: float = _RIGHT) -> list[Axes]:
    """A row of axes in a new figure."""
    figure = Figure((_WIDTH, height), DPI)
    width = (_WIDTH - left - right - _BETWEEN * (count - 1)) / count
    bottom = _BOTTOM / height
    tall = (height - _BOTTOM - _TOP) / height
    row = [
        figure.add_axes(((left + index * (width + _BETWEEN)) / _WIDTH, bottom, width / _WIDTH, tall))
        for index in range(count)
    ]
    for axes in row:
        axes.locator_params(nbins=4 if count > 1 else 6)
        axes.grid(True)
        axes.xaxis.set_label_coords(0.5, -0.3 / (tall * height))
        axes.yaxis.set_label_coords(-0.58 / width, 0.5)
    return row


def tile(title: str = "") -> Axes:
    """Axes in a figure so narrow that its text can be read on a phone. A page sets several in a row."""
    axes = Figure(_TILE, _TILE_DPI).add_axes((0.19, 0.15, 0.77, 0.67))
    axes.locator_params(nbins=4)
    axes.grid(True)
    axes.set_title(title)
    return axes


def side_by_side(images: Sequence[bytes]) -> bytes:
    """PNG images of one height as one."""
    if len(images) == 1:
        return images[0]
    buffer = BytesIO()
    joined = np.hstack([imread(BytesIO(image)) for image in images])
    imsave(buffer, joined, format="png", pil_kwargs={"compress_level": 3})
    return buffer.getvalue()


def png(axes: Axes, legend: Sequence[tuple[Artist, str]] = ()) -> bytes:
    """The figure that holds `axes`. Labels come with their artists, or one with a leading _ would be lost."""
    figure = axes.figure
    assert isinstance(figure, Figure)
    if legend:
        figure.legend(*zip(*legend, strict=True), loc="upper center", ncols=len(legend), frameon=False)
    buffer = BytesIO()
    FigureCanvasAgg(figure).print_png(buffer, pil_kwargs={"compress_level": 3})
    return buffer.getvalue()


def short(text: object, most: int = 36) -> str:
    """One line, cut in the middle, since names tend to differ at either end.

    >>> short("Amer-Indian-Eskimo\\n& Female", 15)
    'Amer-In… Female'
    """
    line = " ".join(str(text).split())
    half = (most - 1) // 2
    return line if len(line) <= most else f"{line[:half]}…{line[-half:]}"
