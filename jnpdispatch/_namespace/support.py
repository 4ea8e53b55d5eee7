"""What the table says that each type does with each function."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from .._dispatch import table
from .._dispatch.definition import Definition
from .._dispatch.function import FUNCTIONS
from .._dispatch.resolve import default_for
from .._dispatch.table import Kind, Rule, Snapshot, TypeRef, find_class, type_name


class Support(NamedTuple):
    level: str  # "keeps structure", "lifted", "densifies" or "refuses"
    rules: list[Rule]

    @property
    def keeps_structure(self) -> bool:
        """By a rule of the type's own, and not by a default that goes through its other rules."""
        return self.level == "keeps structure" and self.rules[0].needs is None


def lineage_of(snapshot: Snapshot, kind: Kind) -> tuple[Kind, ...]:
    cls = find_class(kind.ref)
    return snapshot.lineage(cls) if cls else (kind,)


def _lineage_named(snapshot: Snapshot, ref: TypeRef | None) -> tuple[Kind, ...]:
    """The lineage of a declared type, or () for anything else."""
    kinds = [kind for kind in snapshot.kinds.values() if ref and table.same_type(ref, kind.ref)]
    return lineage_of(snapshot, kinds[0]) if kinds else ()


def support(snapshot: Snapshot, lineage: tuple[Kind, ...], function: Definition) -> Support:
    rules = [
        rule
        for signature, rule in snapshot.signatures.get(function.key, {}).items()
        if any(kind.ref in signature.types for kind in lineage)
    ]
    keys = ((kind.ref, target) for kind in lineage for target in function.targets)
    own = next(filter(None, map(snapshot.rules.get, keys)), None)
    defaults = (default_for(snapshot, lineage, target) for target in function.targets)
    default = next(filter(None, defaults), None)
    # A rule that only converts leaves the defaults to answer.
    if (
        first := (default or own)
        if own and own.via and not (default and default.needs)
        else (own or default)
    ):
        rules.append(first)
    if not rules:
        return Support("densifies" if lineage[0].materialize else "refuses", rules)
    if rules[0].via is None:
        return Support(rules[0].support, rules)
    via = _lineage_named(snapshot, rules[0].via)
    return Support(support(snapshot, via, function).level if via else "densifies", rules)


def is_lifting_tried(lineage: tuple[Kind, ...], function: Definition) -> bool:
    return table.lifting is not None and table.lifting.applies(function, lineage[0])


def _level(snapshot: Snapshot, lineage: tuple[Kind, ...], function: Definition) -> str:
    """The level of ``support``, or "lifted" if the type has a handler for each of the steps."""
    level, rules = support(snapshot, lineage, function)
    if rules and (via := _lineage_named(snapshot, rules[0].via)):
        return _level(snapshot, via, function)
    if rules or table.lifting is None or not is_lifting_tried(lineage, function):
        return level

    def has_handler(name: str) -> bool:
        return support(snapshot, lineage, FUNCTIONS[name]).keeps_structure

    needs = table.lifting.needs(function, lineage[0].layer)
    return "lifted" if needs and all(any(map(has_handler, names)) for names in needs) else level


def support_matrix(
    types: Iterable[TypeRef] | None = None, functions: Collection[str] | None = None
) -> dict[str, dict[str, str]]:
    """For each function that takes arrays, what each type does with it.

    Args:
      types: classes or dotted names. By default, every registered type.
      functions: names such as ``"linalg.solve"``. By default, all.

    Returns:
      ``{function: {type: level}}``. The level is ``"keeps structure"`` where the type has a
      handler, and ``"lifted"`` where it has one for each step of the function. A handler may still
      pass some arguments on. The other levels are ``"densifies"`` and ``"refuses"``. A type that is
      only converted has the level of what it is converted to.

    Examples:
      >>> extend.support_matrix([np.SparseArray], ["sin", "sort"])
      {'sin': {'SparseArray': 'keeps structure'}, 'sort': {'SparseArray': 'densifies'}}
    """
    snapshot = table.current
    wanted = snapshot.kinds if types is None else types
    lineages = {type_name(ref): found for ref in wanted if (found := _lineage_named(snapshot, ref))}
    return {
        key: {name: _level(snapshot, lineage, function) for name, lineage in lineages.items()}
        for key, function in sorted(FUNCTIONS.items())
        if function.parameters.operands and (functions is None or key in functions)
    }


def has_rule(x: object, function: str) -> bool:
    """Whether ``x`` is a container whose type has a rule for a function, and stays as it is.

    Args:
      x: any value.
      function: a name such as ``"linalg.solve"``.

    Returns:
      True if the type has a handler of its own. One that only converts or refuses does not count.

    Examples:
      >>> np.extend.has_rule(np.sparse.eye(2), "transpose"), np.extend.has_rule(1.0, "transpose")
      (True, False)
    """
    snapshot = table.current
    lineage = snapshot.lineage(type(x))
    return bool(lineage) and support(snapshot, lineage, FUNCTIONS[function]).keeps_structure
