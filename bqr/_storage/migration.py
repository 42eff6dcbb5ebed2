"""Bringing the description of an earlier file up to the current version, one version at a time."""

import numpy as np

from bqr._data.domain import Domain
from bqr._posterior.support import Support
from bqr._storage.container import Node


def upgrade(description: Node, version: int) -> None:
    """Rewrite a description in place."""
    for step in (_from_version_1, _from_version_2)[version - 1 :]:
        step(description)


def _from_version_1(description: Node) -> None:
    """Add what version 1 lacks. Its first stage had no density, so there is no law."""
    description["design"]["censoring"] = None
    description["curves"] |= {
        "law": None,
        "normals": None,
        "bridged": False,
        "drawn_jointly": False,
        "contradictions": [],
        "support": Support()._asdict(),
    }
    description["record"] |= {"patterned": [], "sampling": {}}
    if description["rows"]:
        description["rows"] |= {"bounds": None, "sampling": {}}


def _from_version_2(description: Node) -> None:
    """Give the heights of a last ``(1 | g)`` a block each, and rename the rows' intervals."""
    design, curves, record = (description[key] for key in ("design", "curves", "record"))
    law, ties = curves["law"] or {}, design["terms"][-1].pop("ties", None)
    nodes = curves["weights"], curves["inherited"], law.get("curves"), law.get("gamma")
    gaussians = [
        n for n in (*nodes, record["estimates"]["weights"]) if n and n["type"] == "gaussian"
    ]
    design["blocked"] = int(any(node["pooled_sd"].size for node in gaussians))
    for node in gaussians:
        _into_blocks(node, ties)
    record.setdefault("undeclared", {})
    design["best_lines"] = True
    design["offsets"], record["on_scale_of_y"] = [], []
    curves["domain"], curves["masses"] = Domain().to_json({}), [None, None]
    curves["moments"], record["weight_priors"] = None, []
    curves |= dict.fromkeys(["ladder", "correlation", "population_scale"])
    curves |= {"dependent_on": {}, "normal_population": True}
    for key in ("rows", "sample"):
        if rows := description.setdefault(key, None):
            rows["ends"] = rows.pop("bounds")


def _into_blocks(node: Node, ties: Node | None) -> None:
    """Rewrite Gaussians whose last weights have independent noise of sd ``pooled_sd``.

    With `ties`, a root left out its last rows, which are scores × regression × those before them.
    """
    root, sds = node["root"], node.pop("pooled_sd")
    if ties and root.shape[1] < node["mean"].shape[1]:
        given = ties["regression"] @ root[:, -ties["regression"].shape[1] :]
        root = np.concatenate([root, ties["scores"] @ given], axis=1)
    p, none = root.shape[1] - sds.shape[1], np.empty((len(root), 0, 0, 0))
    cross, own = (root[:, p:, None], sds[..., None, None]) if sds.size else (none, none)
    node |= {"root": root[:, :p], "cross": cross, "own": own}
