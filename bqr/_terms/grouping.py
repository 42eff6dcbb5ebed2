"""The groups of a term such as ``(1 | school:room)``, and how rows are matched to them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bqr._data.expressions import Factor
from bqr._data.variables import Frame, Variable
from bqr._terms.factors import check_levels_are_groups


@dataclass(frozen=True)
class Grouping:
    """The categories that define some groups.

    `cells` has a row of their codes for each combination that occurs in the data, which is a group.
    """

    factors: tuple[Factor, ...]
    cells: np.ndarray

    @classmethod
    def learn(
        cls,
        factors: tuple[Factor, ...],
        variables: Mapping[Factor, Variable],
        frame: Frame,
        counts: np.ndarray,
    ) -> "Grouping":
        """Find the groups, refusing a single one, or one for each row."""
        if len(factors) == 1:
            levels = variables[factors[0]].levels
            cells = np.arange(len(levels))[:, None]
        else:
            cells = np.unique(np.stack([frame[factor] for factor in factors], axis=1), axis=0)
            names = [np.array(variables[f].levels)[cells[:, j]] for j, f in enumerate(factors)]
            levels = tuple(map(":".join, zip(*names, strict=True)))
        grouping = cls(factors, cells)
        check_levels_are_groups(grouping.name, levels, counts, math.inf)
        return grouping

    @property
    def name(self) -> str:
        """The grouping as a formula spells it."""
        return ":".join(factor.name for factor in self.factors)

    def codes(self, frame: Frame) -> np.ndarray:
        """Number each row's group. New groups follow the known ones."""
        if len(self.factors) == 1:
            given = frame[self.factors[0]]
            return np.where(
                given < len(self.cells), self._positions.take(given, mode="clip"), given
            )
        given = np.stack([frame[factor] for factor in self.factors], axis=1)
        place = self._positions.take(np.searchsorted(self._keys, _as_keys(given)), mode="clip")
        new = (self.cells[place] != given).any(axis=1)
        place[new] = len(self.cells) + np.unique(given[new], axis=0, return_inverse=True)[1].ravel()
        return place

    @cached_property
    def _keys(self) -> np.ndarray:
        """The keys of the cells, sorted."""
        return _as_keys(self.cells)[self._positions]

    @cached_property
    def _positions(self) -> np.ndarray:
        """The group of each of the sorted keys."""
        return np.argsort(_as_keys(self.cells))

    def to_json(self, positions: Mapping[Factor, int]) -> dict[str, Any]:
        """Describe the grouping for a saved fit."""
        if len(self.factors) == 1 and (np.diff(self.cells[:, 0]) > 0).all():
            return {"variable": positions[self.factors[0]]}
        return {"variables": [positions[factor] for factor in self.factors], "cells": self.cells}

    @classmethod
    def from_json(cls, node: dict[str, Any], variables: list[Variable]) -> "Grouping":
        """Undo `to_json`."""
        if "cells" in node:
            return cls(tuple(variables[j].factor for j in node["variables"]), node["cells"])
        group = variables[node["variable"]]
        return cls((group.factor,), np.arange(len(group.levels))[:, None])


def _as_keys(cells: np.ndarray) -> np.ndarray:
    """Join each row of codes into one string of bytes, which sorts as the row does."""
    return cells.astype(">u4", order="C").view(f"S{4 * cells.shape[1]}")[:, 0]
