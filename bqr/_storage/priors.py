"""Each τ's prior of the weights, from which a loaded fit's `idata` gets PyMC's variable z."""

from typing import Any, get_args

from bqr._storage.container import Node
from bqr._terms.components import Component
from bqr._terms.prior import Part, Place, Prior

_COMPONENTS = {kind.__name__.lower(): kind for kind in get_args(Component)}


def write_prior(prior: Prior) -> Node:
    """Describe K(θ)."""
    parts = [
        {
            "place": [None if at is None else [_index(at.start), _index(at.stop)] for at in place],
            "first": int(first),
            "component": _write_component(component),
        }
        for place, first, component in prior.parts
    ]
    return {"fixed": prior.fixed, "fixed_in_groups": prior.fixed_in_groups, "parts": parts}


def read_prior(node: Node) -> Prior:
    """Rebuild K(θ), without the priors of θ."""
    parts = []
    for part in node["parts"]:
        columns, groups = part["place"]
        place = Place(slice(*columns), groups and slice(*groups))
        parts.append(Part(place, part["first"], _read_component(part["component"])))
    return Prior(node["fixed"], node["fixed_in_groups"], parts)


def _index(end: Any) -> int | None:
    return None if end is None else int(end)


def _write_component(component: Any) -> Node:
    fields = component._asdict()
    if "part" in fields:
        fields["part"] = _write_component(fields["part"])
    return {"type": type(component).__name__.lower()} | fields


def _read_component(node: Node) -> Any:
    kind = _COMPONENTS[node["type"]]
    return kind(*(_read_component(node[f]) if f == "part" else node[f] for f in kind._fields))
