"""Small SVG charts in one shared style."""

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

SERIES_COLORS = ("#1f6feb", "#d1600a", "#1a7f37", "#8250df", "#bf3989", "#57606a", "#0598bc", "#cf222e", "#9a6700")
REFERENCE_COLOR = "#8c959f"  # For the axes and for baselines.
RC_PARAMS: Any = {
    "axes.prop_cycle": f"cycler(color={SERIES_COLORS})",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": REFERENCE_COLOR,
    "font.size": 10,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "text.parse_math": False,  # A `$` in a user's name must not start a formula.
    "svg.hashsalt": "twinview",  # Element ids are otherwise random, so equal charts would give different files.
}
OMITTED_SVG_METADATA = dict.fromkeys(("Date", "Creator", "Format", "Type"))  # These hold a timestamp and URLs.
BOTTOM_MARGIN_INCHES = 0.55  # Fits the tick labels and the axis label.
AXES_END_FRACTION = 0.97  # The top and right edges of the axes, as a fraction of the figure.


class Chart:
    """One plot, with the text that a page shows around it.

    Attributes:
        title: The heading above the plot.
        caption: How to read the plot.
        svg: The rendered plot. It is empty until the block of `create_axes` ends.
    """

    def __init__(self, title: str, caption: str = "") -> None:
        self.title = title
        self.caption = caption
        self.svg = b""

    @property
    def data_url(self) -> str:
        """The SVG as a URL that an `<img>` element can embed."""
        return "data:image/svg+xml;base64," + base64.b64encode(self.svg).decode()

    @contextmanager
    def create_axes(
        self, x_label: str, y_label: str, size_inches: tuple[float, float] = (4.8, 3.0), left_margin: float = 0.14
    ) -> Iterator[Axes]:
        """Open axes to draw on. On exit, add a legend if any artist has a label, and render `svg`.

        Args:
            x_label: The label of the horizontal axis.
            y_label: The label of the vertical axis.
            size_inches: The figure's width and height.
            left_margin: The space for the vertical axis's labels, as a fraction of the width.

        Yields:
            The axes, of a figure that pyplot's global state does not know.
        """
        with mpl.rc_context(RC_PARAMS):
            figure = Figure(figsize=size_inches)
            bottom_margin = BOTTOM_MARGIN_INCHES / size_inches[1]
            bounds = (left_margin, bottom_margin, AXES_END_FRACTION - left_margin, AXES_END_FRACTION - bottom_margin)
            axes = figure.add_axes(bounds, xlabel=x_label, ylabel=y_label)
            yield axes
            legend_handles, _ = axes.get_legend_handles_labels()
            if legend_handles:
                axes.legend()
            buffer = io.BytesIO()
            figure.savefig(buffer, format="svg", metadata=OMITTED_SVG_METADATA)
            self.svg = buffer.getvalue()
