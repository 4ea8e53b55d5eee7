"""What the table says that each type does with each function."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from .._dispatch import table
from .._dispatch.definition import Definition
from .._dispatch.function import FUNCTIONS
from .._dispatch.resolve import default_for
from .._dispatch.table import Kind, Rule, Snapshot, TypeRef, find_class, type_name


class Support(NamedTuple):
    level: str  # "keeps structure", "densifies" or "refuses"
    rules: list[Rule]

    @property
    def keeps_structure(self) -> bool:
        """By a rule of the type's own, and not by a default that goes through its other rules."""
        return self.level == "keeps structure" and self.rules[0].needs is None


def lineage_of(snapshot: Snapshot, kind: Kind) -> tuple[Kind, ...]:
    cls = find_class(kind.ref)
    return snapshot.lineage(cls) if cls else (kind,)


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
    if (via := rules[0].via) is None:
        return Support(rules[0].support, rules)
    kinds = [kind for kind in snapshot.kinds.values() if table.same_type(via, kind.ref)]
    if not kinds:
        return Support("densifies", rules)
    return Support(support(snapshot, lineage_of(snapshot, kinds[0]), function).level, rules)


def support_matrix(
    types: Iterable[TypeRef] | None = None, functions: Collection[str] | None = None
) -> dict[str, dict[str, str]]:
    """For each function that takes arrays, what each type does with it.

    Args:
      types: classes or dotted names. By default, every registered type.
      functions: names such as ``"linalg.solve"``. By default, all.

    Returns:
      ``{function: {type: level}}``. The level is ``"keeps structure"`` where the type has a
      handler (which may still pass some arguments on), else ``"densifies"`` or ``"refuses"``.
      A type that is only converted has the level of what it is converted to.
    """
    snapshot = table.current
    wanted = list(snapshot.kinds if types is None else types)
    lineages = {
        type_name(ref): lineage_of(snapshot, kind)
        for ref in wanted
        for kind in snapshot.kinds.values()
        if table.same_type(ref, kind.ref)
    }
    return {
        key: {
            name: support(snapshot, lineage, function).level for name, lineage in lineages.items()
        }
        for key, function in sorted(FUNCTIONS.items())
        if function.parameters.operands and (functions is None or key in functions)
    }


def has_rule(x: object, function: str) -> bool:
    """Whether ``x`` is a container whose type has a rule for a function, and stays as it is.

    Args:
      x: any value.
      function: a name such as ``"linalg.solve"``.

    Examples:
      >>> np.extend.has_rule(np.sparse.eye(2), "transpose"), np.extend.has_rule(1.0, "transpose")
      (True, False)
    """
    snapshot = table.current
    lineage = snapshot.lineage(type(x))
    return bool(lineage) and support(snapshot, lineage, FUNCTIONS[function]).keeps_structure
