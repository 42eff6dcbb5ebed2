"""Several posteriors against each other. In each mapping and list, the reference comes first."""

from collections.abc import Iterable, Mapping
from itertools import cycle
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from bqr import _arviz
from bqr._engines.registry import ENGINES
from bqr.plots._style import COLOURS, GREY, MARKERS, axes, dodge, finish, plain


def colours_of(methods: Mapping[str, str]) -> list[str]:
    """Colour fits, given by name with their methods, so that a method looks alike in every plot.

    The reference is grey. Further fits by one method take the colours that are left over.
    """
    _, *names = methods
    own, chosen = dict(zip(ENGINES, COLOURS, strict=False)), {}
    for name in sorted(names, key=lambda name: name != methods[name]):
        if methods[name] in own:
            chosen[name] = own.pop(methods[name])
    spare = cycle([c for c in reversed(COLOURS) if c not in chosen.values()] or COLOURS)
    return [GREY, *(chosen.get(name) or next(spare) for name in names)]


def bands(
    x: Any,
    curves: Mapping[str, tuple[np.ndarray, np.ndarray, np.ndarray]],
    colours: list[str],
    xlabel: str,
    ylabel: str,
    title: str,
    ax: Axes | None,
) -> Axes:
    """Overlay each fit's mean, lower and upper bound. The reference's band is shaded."""
    ax, legend = axes(ax), {}
    for k, (label, (mean, lower, upper)) in enumerate(
        zip(_labels(curves), curves.values(), strict=True)
    ):
        colour = colours[k]
        if _is_categorical(x):
            places = np.arange(len(x)) + 0.6 * dodge(k, len(curves))
            ax.vlines(places, lower, upper, color=colour)
            (legend[label],) = ax.plot(places, mean, MARKERS[k % len(MARKERS)], color=colour)
            ax.set_xticks(range(len(x)), map(plain, x))
            continue
        (legend[label],) = ax.plot(x, mean, color=colour, linewidth=1.3)
        if k:
            ax.plot(x, lower, x, upper, color=colour, linewidth=0.9, linestyle="--")
        else:
            ax.fill_between(x, lower, upper, color=colour, alpha=0.25, linewidth=0)
    return finish(ax, xlabel, ylabel, title, legend)


def sd_ratio(
    x: Any,
    sds: Mapping[str, np.ndarray],
    colours: list[str],
    xlabel: str,
    title: str,
    ax: Axes | None,
) -> Axes:
    """Draw each fit's sd ÷ the reference's."""
    ax, legend, reference = axes(ax), {}, next(iter(sds.values()))
    places = list(map(plain, x)) if _is_categorical(x) else x
    for k, (label, sd) in enumerate(zip(_labels(sds), sds.values(), strict=True)):
        style = MARKERS[k % len(MARKERS)] if _is_categorical(x) else "-"
        ratio = sd / np.where(reference > 0, reference, np.nan)
        (legend[label],) = ax.plot(places, ratio, style, color=colours[k])
    ax.set_ylim(0, max(1.25, ax.get_ylim()[1]))
    return finish(ax, xlabel, "posterior sd ÷ the reference's", title, legend)


def equal_datasets(posteriors: Mapping[str, Mapping[str, np.ndarray]]) -> dict[str, xr.Dataset]:
    """Make one chain of each fit's draws, all of one length, which ArviZ needs to align them."""
    count = min(len(draws) for values in posteriors.values() for draws in values.values())
    numbers, datasets = np.arange(count), {}
    for name, values in posteriors.items():
        thinned = {
            plain(label): (("chain", "draw"), draws[None, numbers * len(draws) // count])
            for label, draws in values.items()
        }
        datasets[name] = xr.Dataset(thinned, {"chain": [0], "draw": numbers})
    return datasets


def forest(
    posteriors: dict[str, xr.Dataset], colours: list[str], ci_prob: float, unit: str, title: str
) -> np.ndarray:
    """Draw ArviZ's forest plot, and label it."""
    escaped = {plain(name): draws for name, draws in posteriors.items()}
    drawn = _arviz.forest(escaped, colours, ci_prob)
    finish(drawn[-1], unit, "", title, {})
    return _with_legend(drawn, posteriors, colours)


def density(
    posteriors: dict[str, xr.Dataset], colours: list[str], unit: str, title: str
) -> np.ndarray:
    """Draw ArviZ's density plot, and label it."""
    drawn = _arviz.density(posteriors, colours)
    for ax in drawn:
        ax.set_xlabel(plain(unit))
    drawn[0].set_ylabel("posterior density")
    drawn[0].figure.suptitle(plain(title))
    return _with_legend(drawn, posteriors, colours)


def _with_legend(drawn: np.ndarray, names: Iterable[str], colours: list[str]) -> np.ndarray:
    figure = drawn[0].figure
    figure.set_layout_engine("constrained")
    handles = [Line2D([], [], color=colour, linewidth=2) for colour in colours]
    labels = list(map(plain, _labels(names)))
    figure.legend(handles, labels, loc="outside right center", fontsize="small", frameon=False)
    return drawn


def _labels(names: Iterable[str]) -> list[str]:
    reference, *others = names
    return [f"{reference} (reference)", *others]


def _is_categorical(x: Any) -> bool:
    return isinstance(x[0], str)
