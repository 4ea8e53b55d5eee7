"""Bringing items of a collection together, where their types know nothing of each other."""

from collections.abc import Callable, Iterable
from typing import Any

from .._dispatch import table
from .._dispatch.function import function_behind
from .._dispatch.policy import check_policy
from .._dispatch.resolve import call_on, strays


def compatible(func: Callable[..., Any], values: Iterable[Any]) -> list[Any]:
    """Operands for ``func``, converted only as far as is needed for the call not to be ambiguous.

    Storage and lazy types mean their dense forms, so a collection may hold any mix of them. Of two
    unrelated ones, one becomes the other through ``to_coo`` and ``from_coo``, or else is
    materialized under the densify policy. A handler that is registered for the pair comes first.

    Args:
      func: the mirrored function that will get the values.
      values: arrays and containers.

    Returns:
      A list of the values, some of them converted.

    Examples:
      >>> @extend.container(materialize=lambda x: np.ones(x.shape))
      ... class Ones(extend.Operators):
      ...     shape, dtype = (3,), np.dtype("float32")
      >>> with np.options(densify="allow"):
      ...     values = extend.compatible(np.add, [np.sparse.zeros(3), Ones()])
      >>> [extend.is_container(x) for x in values]
      [True, False]
    """
    given, function = list(values), function_behind(func)
    if function is None or len({type(x) for x in given if table.is_container(x)}) < 2:
        return given
    kept, others = strays(table.current, function, given)
    target = table.kind_of(type(kept))

    def converted(x: Any) -> Any:
        kind = table.kind_of(type(x))
        assert kind is not None and target is not None
        if kind.to_coo and target.from_coo and (entries := kind.to_coo(x)) is not NotImplemented:
            return target.from_coo(*entries)
        if kind.materialize is None:
            return x  # the call then says what is missing
        check_policy(call_on(function, given), given, x)
        return kind.materialize(x)

    return [converted(x) if any(x is y for y in others) else x for x in given]
