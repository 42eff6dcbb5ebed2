"""How a plot names its axes, and ticks those of a transformed column in the data's units.

Only the ticks change. The coordinates stay those of the fit's tables, for users to draw on.
"""

from typing import Any, NamedTuple

import numpy as np

from bqr._data.domain import Domain
from bqr._data.expressions import Expression
from bqr._data.link import Link
from bqr._data.rows import Rows
from bqr._data.transform import Transform
from bqr._reports.arguments import transform_for
from bqr._terms.design import Design
from bqr.plots._style import plain
from bqr.plots._ticks import tick_in_data_units

LOG_LINK = Link(low=0.0)
_LOGS = ("log", "log2", "log10")


class Units(NamedTuple):
    """The units of an axis whose coordinate is `drawn`, a function of one column.

    With `is_ratio` the coordinate is a difference of logarithms, and is ticked as a factor.
    """

    drawn: Expression
    is_ratio: bool = False

    @property
    def name(self) -> str:
        """The column in whose units the ticks are."""
        return self.drawn.columns()[0]

    @property
    def is_log(self) -> bool:
        """Whether the coordinate is a logarithm of the column itself."""
        return self.drawn.operation in _LOGS and self.drawn.operands == (Expression(self.name),)

    def of_differences(self) -> "Units | None":
        """Return the units of a difference of two coordinates, which exist only for logarithms."""
        return Units(self.drawn, is_ratio=True) if self.is_log else None

    def mark(self, axis: Any) -> None:
        """Tick an axis, and add its scale to any label that it has."""
        tick_in_data_units(axis, self.drawn, "×" if self.is_ratio else "")
        if label := axis.get_label_text():
            note = "log scale" if self.is_log else f"on the scale of {self.drawn.text}"
            axis.set_label_text(f"{label} ({plain(note)})")


def response_label(design: Design, transform: Transform) -> str:
    """Name y on the scale that is drawn."""
    ends, censoring = [design.response.factor.expression], design.formula.censoring
    if censoring and censoring.kind == "between":
        ends.append(censoring.second)
    names = (end.columns()[0] if transform.steps else end.text for end in ends)
    return " to ".join(dict.fromkeys(names))


def response_units(design: Design, rows: Rows | None) -> Units | None:
    """Return the units of the formula's response, if it is a curved, rising function of a column.

    A linear function is itself a choice of units, and a falling one would reverse the centiles.
    """
    try:
        transform = transform_for(design, rows, "response")
    except ValueError:
        return None
    low, middle, high = transform.apply(np.array([0.2, 0.5, 0.8]))
    is_linear = np.isclose(middle - low, high - middle, rtol=1e-6, atol=0)
    return None if is_linear or transform.falls else Units(transform.expression)


def term_units(domain: Domain, label: str, response: Units | None) -> Units | None:
    """Return the units of the scale on which terms add up, given those of the `response`."""
    if domain.hides_link or domain.link.is_identity:
        return response
    if domain.link == LOG_LINK:
        return Units(Expression(f"log({label})", "log", (Expression(label),)))
    return None


def log_axis(axis: Any) -> None:
    """Make the x or y axis logarithmic, with ticks that read as plain numbers."""
    axis.axes.set(**{f"{axis.axis_name}scale": "log"})
    tick_in_data_units(axis, Expression("x"))
