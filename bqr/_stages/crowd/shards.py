"""The groups in a new order, with the core first, and their rows in shards of whole groups."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bqr._data.rows import Rows
from bqr._data.sampling import Sampling
from bqr._maths.features import Features, SparseFeatures
from bqr._maths.gaussian import update
from bqr._maths.linalg import row_norms
from bqr._models.distribution import DistributionModel
from bqr._models.observations import Block, Observations
from bqr._terms.design import Design
from bqr._terms.prior import Prior

_FEWEST_GROUPS = 4000
_CORE_GROUPS, _CORE_ROWS, _CORE_ROWS_A_WEIGHT = 500, 8000, 150
_SHARD_GROUPS, _SHARD_ROWS = 250, 16_000
_PROBES = 8
_GOLDEN = (5**0.5 - 1) / 2


def is_crowd(design: Design, rows: Rows) -> bool:
    """Say whether the groups far outnumber a core. Dependent or weighted rows are not served."""
    groups = design.pooled_heights
    return rows.sampling.is_simple and groups > max(_FEWEST_GROUPS, 3 * _core_size(design, rows))


def _core_size(design: Design, rows: Rows) -> float:
    wanted = max(_CORE_ROWS, _CORE_ROWS_A_WEIGHT * design.dense_size)
    return max(_CORE_GROUPS, design.pooled_heights * wanted / len(rows.y))


def choose_core(design: Design, rows: Rows, prior: Prior) -> tuple[Design, np.ndarray]:
    """Put the core's groups first. Also returns the number of groups that each stands for.

    Half of a group's chance goes with its rows' leverage on the shared weights, and half is even.
    """
    features, p = design.features(rows.frame, len(rows.y), training=True), design.dense_size
    assert isinstance(features, SparseFeatures)
    shared, codes, size = features.up_to(p), group_codes(features), _core_size(design, rows)
    # Rough leverages will do. A level that these few rows lack gets a high one, from its prior.
    few = np.flatnonzero(codes % int(design.pooled_heights / size) == 0)
    sites = shared.take(few).sites(rows.counts[few], rows.counts[few])
    root = update(prior.root(prior.start), sites).posterior.root
    probes = root @ np.random.default_rng(0).standard_normal((p, _PROBES))
    leverage = np.bincount(codes, rows.counts * row_norms(shared.dot(probes)))
    chance = size * (leverage / leverage.sum() + 1 / len(leverage)) / 2
    # Multiples of the golden ratio spread the choice evenly along the leverages.
    draw = np.empty(len(chance))
    draw[np.argsort(chance.astype(np.float32), kind="stable")] = np.arange(len(draw)) * _GOLDEN % 1
    order = np.argsort(draw >= chance, kind="stable")
    return design.with_groups(order), 1 / np.minimum(chance[draw < chance], 1)


class Shard(NamedTuple):
    """Some whole groups: their `rows`, and a `model` and a `block` that have no other group.

    `places` finds that model's weights among those of all the groups.
    """

    rows: np.ndarray
    block: Block
    model: DistributionModel
    places: np.ndarray


class Crowd(NamedTuple):
    """A model and its rows: `whole`, and in `shards` that stay in the cache.

    The first shard is the core, in which each group stands for its `multiples`.
    """

    model: DistributionModel
    whole: Block
    shards: list[Shard]
    multiples: np.ndarray

    @classmethod
    def of(cls, model: DistributionModel, whole: Block, multiples: np.ndarray) -> "Crowd":
        """Split the rows of a model whose first groups are the core."""
        design, p, groups = model.design, model.gamma.stop, model.design.pooled_heights
        codes, core = group_codes(whole.features), len(multiples)
        order, starts = np.argsort(codes), np.append(0, np.bincount(codes).cumsum())
        count = max(min(len(codes) // _SHARD_ROWS + 1, (groups - core) // _SHARD_GROUPS), 1)
        ends, shards = np.linspace(core, groups, count + 1).astype(int).tolist(), []
        for first, stop in zip([0, *ends], ends, strict=False):
            block = whole.take(rows := order[starts[first] : starts[stop]])
            block = block._replace(features=block.features.named[0])
            own = replace(model, design=design.with_groups(slice(first, stop)))
            places = np.r_[:p, p + first : p + stop, p + groups + first : p + groups + stop]
            shards.append(Shard(rows, block, own, places))
        return cls(model, whole, shards, multiples)

    @property
    def core(self) -> Shard:
        """The first shard."""
        return self.shards[0]

    @staticmethod
    def observed(block: Block, rounding: float) -> Observations:
        """Return rows that are all read in every sum."""
        return Observations(block, slice(None), np.ones(1), rounding, Sampling())


def group_codes(features: Features) -> np.ndarray:
    """Return each row's group."""
    assert isinstance(features, SparseFeatures)
    return features.columns[:, -1] - len(features.mixing)
