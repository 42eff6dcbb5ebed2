"""A grid of panels with one title and one legend."""

import math
from collections.abc import Mapping
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from bqr.plots._style import finish, plain, wrapped_title

_MOST_PANELS = 300


def are_several(ax: Any) -> bool:
    """Say whether ``ax=`` gives the axes of panels."""
    return isinstance(ax, list | tuple | np.ndarray)


def drawn_on(first: Axes, given: Any) -> list[Axes]:
    """Find all the axes of a plot, from the one that it returned and the ``ax=`` it was given."""
    return first.figure.axes if given is None else [a for a in np.ravel(given) if a.has_data()]


def check_panels(count: int) -> None:
    """Refuse more panels than a figure holds."""
    if count > _MOST_PANELS:
        raise ValueError(
            f"This needs {count:,} panels, and a figure holds {_MOST_PANELS}. Choose fewer."
        )


class Panels:
    """The user's axes, or those of a new figure, for panels of about `size` inches each."""

    def __init__(self, ax: Any, count: int, size: tuple[float, float]) -> None:
        check_panels(count)
        self._figure = None
        if ax is None:
            self._columns = count if count <= 3 else math.ceil(math.sqrt(count))
            rows = math.ceil(count / self._columns)
            inches = max(self._columns * size[0], 6), max(rows * size[1], 3) + 1
            self._figure = plt.figure(figsize=inches, layout="constrained")
            grid = self._figure.add_gridspec(rows, self._columns)
            ax = [self._figure.add_subplot(grid[k]) for k in range(count)]
        self.axes: list[Axes] = list(np.ravel(ax))[:count]
        if not all(isinstance(each, Axes) for each in self.axes):
            raise TypeError(f"ax must hold matplotlib Axes, or be None; got {type(ax).__name__}.")
        if len(self.axes) < count:
            raise ValueError(
                f"{count} panels need {count} axes, and ax= has {len(self.axes)}. Pass an array of "
                f"them, as from plt.subplots, or leave ax= out."
            )

    def share_limits(self) -> None:
        """Give all panels the same limits. Matplotlib's own sharing takes quadratic time."""
        corners = np.vstack([ax.dataLim.get_points() for ax in self.axes])
        for ax in self.axes:
            ax.update_datalim(corners)
            ax.autoscale_view()

    def finish(
        self, names: list[str], xlabel: str, ylabel: str, title: str, legend: Mapping[str, Any]
    ) -> Axes:
        """Label the panels, and return the first. The user's figure gets no title of its own."""
        if self._figure is None:
            for ax, name in zip(self.axes[1:], names[1:], strict=True):
                finish(ax, xlabel, ylabel, name, {})
            return finish(self.axes[0], xlabel, ylabel, f"{title}\n{names[0]}".strip(), legend)
        for k, (ax, name) in enumerate(zip(self.axes, names, strict=True)):
            is_lowest, is_left = k + self._columns >= len(names), k % self._columns == 0
            finish(ax, xlabel if is_lowest else "", ylabel if is_left else "", name, {})
        width = self._figure.get_figwidth()
        self._figure.suptitle(wrapped_title(title, int(12 * width)), fontsize="medium")
        if legend:
            self._figure.legend(
                legend.values(),
                map(plain, legend),
                loc="outside lower center",
                ncols=int(width / (0.6 + 0.065 * max(map(len, legend)))) or 1,
                fontsize="small",
                frameon=False,
            )
        return self.axes[0]
