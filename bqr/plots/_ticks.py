"""Ticks at round values of the data, on an axis that is not linear in them."""

from typing import Any

import numpy as np
from matplotlib.ticker import Formatter, Locator, MaxNLocator, NullLocator

from bqr._data.expressions import Expression
from bqr._data.transform import Transform

_LEAST_GAP = 0.08
"""The least distance between two ticks, as a share of the axis."""
_POWERS = 10.0 ** np.arange(15, -16, -1)


def tick_in_data_units(axis: Any, drawn: Expression, prefix: str = "") -> None:
    """Tick an axis whose coordinate is `drawn`, a rising function of one column, in that column."""
    axis.set_major_locator(_RoundValues(drawn))
    axis.set_major_formatter(_Values(drawn, prefix))
    axis.set_minor_locator(NullLocator())


class _RoundValues(Locator):
    """Ticks at equal steps of the data if those look about even, or else at the roundest values."""

    def __init__(self, drawn: Expression) -> None:
        self._drawn = drawn

    def __call__(self) -> Any:
        assert self.axis is not None
        return self.tick_values(*sorted(self.axis.get_view_interval()))

    def tick_values(self, vmin: float, vmax: float) -> Any:
        """Return the ticks' coordinates."""
        transform = Transform.of(self._drawn)
        seen = transform.undo(np.linspace(vmin, vmax, 50))
        if not (seen := seen[np.isfinite(seen)]).size:
            return []
        scale = self.axis.get_transform().transform  # type: ignore[union-attr]
        start, stop = scale(np.array([vmin, vmax]))

        def within(values: Any) -> tuple[np.ndarray, np.ndarray]:
            """Return the coordinates of the values in view, and their shares of the axis."""
            at = transform.apply(values[(values >= seen.min()) & (values <= seen.max())])
            at = at[(at >= vmin) & (at <= vmax)]
            return at, (scale(at) - start) / (stop - start)

        steps = np.asarray(MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(seen.min(), seen.max()))
        even, shares = within(steps)
        if len(even) > 2 and np.diff(shares).min() > _LEAST_GAP and np.ptp(shares) > 0.65:
            return even
        rounded = [np.zeros(1)]
        for digit in (1, 5, 2, 3, 7):
            rounded += [digit * _POWERS, -digit * _POWERS]
            if seen.max() <= 1:
                rounded.append(1 - digit * _POWERS[_POWERS < 1])
        ticks: dict[float, float] = {}
        for at, share in zip(*within(np.concatenate([*rounded, steps])), strict=True):
            if all(abs(share - other) > _LEAST_GAP for other in ticks.values()):
                ticks[at] = share
        return sorted(ticks)


class _Values(Formatter):
    """Labels each tick with the value of the data there."""

    def __init__(self, drawn: Expression, prefix: str) -> None:
        self._drawn, self._prefix = drawn, prefix

    def __call__(self, x: float, pos: int | None = None) -> str:
        transform = Transform.of(self._drawn)
        # Undoing a shift leaves a rounding error in the place of zero.
        value = 0.0 if transform.apply(np.zeros(1))[0] == x else transform.undo(np.array([x]))[0]
        return self.fix_minus(f"{self._prefix}{value:,.10g}")
