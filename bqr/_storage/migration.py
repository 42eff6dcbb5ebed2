"""Bringing the description of an earlier file up to the current version."""

from bqr._posterior.support import Support
from bqr._storage.container import Node


def upgrade_version_1(description: Node) -> None:
    """Add, in place, what version 1 lacks. Its first stage had no density, so there is no law."""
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
