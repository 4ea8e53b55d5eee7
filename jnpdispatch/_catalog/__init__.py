"""What each mirrored function is. Data only: nothing here imports JAX."""

import importlib

from . import _traits
from ._model import (
    AXIS_PARAMETERS,
    Entry,
    Family,
    Operand,
    Output,
    Role,
    Trait,
    entries,
    parse_operands,
)

__all__ = [
    "AXIS_PARAMETERS",
    "CATALOG",
    "Entry",
    "Family",
    "Operand",
    "Output",
    "Role",
    "Trait",
    "parse_operands",
    "ufunc_method_entry",
]

# A module for each family, and one for each companion module, whose families are mixed.
_MODULES = [family.value for family in Family if family is not Family.UNCLASSIFIED] + [
    "nn",
    "special",
]
TABLES: list[dict[str, Entry]] = [
    importlib.import_module(f"._{name}", __name__).ENTRIES for name in _MODULES
]

_UFUNC_METHODS = {
    **entries(Family.REDUCTION, "data initial:data where:mask", "reduce"),
    **entries(Family.REDUCTION, "data index", "reduceat"),
    **entries(Family.SCAN, "data", "accumulate"),
    **entries(Family.CONTRACTION, "data data", "outer"),
    **entries(Family.INDEXING, "data index data", "at"),
}


def ufunc_method_entry(ufunc: Entry, method: str) -> Entry:
    traits = frozenset({Trait.FLATTENING} if method == "reduce" else ())
    return _UFUNC_METHODS[method]._replace(
        name=f"{ufunc.name}.{method}", traits=traits, is_foreign=ufunc.is_foreign
    )


def _with_traits() -> dict[str, Entry]:
    traits: dict[str, frozenset[Trait]] = {}
    for trait, names in _traits.MEMBERS.items():
        for name in names.split():
            traits[name] = traits.get(name, frozenset()) | {trait}
    return {
        alias: entry._replace(traits=traits[entry.name]) if entry.name in traits else entry
        for table in TABLES
        for alias, entry in table.items()
    }


CATALOG = _with_traits()
