"""Refusing a program that would give a wrapper type's own functions another meaning.

A storage type means its dense form, so any way to a result is as good as another. A wrapper may
mean more: a masked array's ``mean`` is not its sum over its size. But JAX traces ``jnp.mean`` to
just that, and the program does not say which function its primitives came from.

So the wrapper's data is followed through the program. Each value remembers the last two steps that
the data took to reach it, its *trails*, and a function is recognised by how its program ends.
"""

import inspect
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy

from .. import extend
from .._catalog import CATALOG
from .._derived.derivations import derived
from .._dispatch import table
from .._errors import DispatchError
from .._jaxpr import Equation, Program, shapes_of
from ..extend import namespace as np
from .densify import unreported
from .flow import Flow, Path
from .step import on_host

Trail = tuple[str, ...]

_TRAIL_LENGTH = 2
# JAX puts these between the steps of its functions, according to dtypes and keywords.
_COPIES = ("convert_element_type", "broadcast_in_dim", "reshape", "squeeze", "transpose", "pvary")
_UNREMARKABLE = (*_COPIES, "select_n", "real", "abs", "copy", "stop_gradient")


class _Ending(NamedTuple):
    """A function's last step, and how the trail of each of its first operands ends."""

    step: str
    trails: tuple[Trail, ...]
    functions: str


_ENDINGS = (
    _Ending("div by a count", (("reduce_sum",),), "mean average"),
    _Ending("div", (("square", "reduce_sum"),), "var std nanvar nanstd"),
    _Ending("div", (("isnan", "reduce_sum"),), "nanmean"),
    _Ending("sqrt", (("square", "reduce_sum"),), "linalg.norm linalg.vector_norm"),
    _Ending("reduce_sum", (("isnan",),), "nansum"),
    _Ending("reduce_prod", (("isnan",),), "nanprod"),
    _Ending("reduce_max", (("isnan",),), "nanmax"),
    _Ending("reduce_min", (("isnan",),), "nanmin"),
    _Ending("reduce_sum", (("ne",),), "count_nonzero"),
    _Ending("sub", (("reduce_max",), ("reduce_min",)), "ptp"),
    _Ending("div", (("exp",), ("exp", "reduce_sum")), "nn.softmax"),
    _Ending("log", (("exp", "reduce_sum"),), "nn.log_softmax nn.logsumexp"),
    _Ending(
        "sort", ((),), "sort argsort median nanmedian quantile nanquantile percentile nanpercentile"
    ),
)
RECOGNISED = [name for ending in _ENDINGS for name in ending.functions.split()]


class _Value(NamedTuple):
    """What is known of a value.

    Attributes:
      trails: one for each way in which the wrapper's data reaches it.
      terms: if it is a sum, how many elements were added.
      numbers: if it is a constant, its value.
    """

    trails: frozenset[Trail] = frozenset()
    terms: frozenset[int] = frozenset()
    numbers: frozenset[float] = frozenset()


def _step_names(equation: Equation, operands: list[_Value]) -> list[str]:
    """What a step is called in a trail, and then any name that says more."""
    name, given = equation.primitive.name, equation.invars
    if name == "ne" and given[0] is given[1]:
        return ["isnan"]
    if name == "integer_pow" or (name == "mul" and all(x.trails for x in operands)):
        return ["square"]
    if name == "div" and _may_count(*operands):
        return [name, "div by a count"]
    return [name]


def _may_count(total: _Value, divisor: _Value) -> bool:
    """Whether a divisor is the number of a sum's terms, or itself a sum, as of a mask."""
    has_symbolic_length = any(not isinstance(count, int) for count in total.terms)
    # A count is rounded to the sum's dtype, which may have only 8 bits of precision.
    is_equal = not has_symbolic_length and any(
        math.isclose(count, number, rel_tol=2**-8)
        for count in total.terms
        for number in divisor.numbers
    )
    return has_symbolic_length or is_equal or bool(divisor.terms)


def _ends_with(value: _Value, last: Trail) -> bool:
    return any(trail[len(trail) - len(last) :] == last for trail in value.trails)


class _Search(Flow[_Value]):
    def __init__(self) -> None:
        self.found: set[_Ending] = set()

    def of_constant(self, value: Any, aval: Any) -> _Value:
        is_number = not isinstance(value, jax.Array) and numpy.shape(value) == ()
        if not is_number or numpy.isnan(number := numpy.asarray(value)):
            return _Value()
        return _Value(numbers=frozenset({float(abs(number.item()))}))

    def joined(self, *facts: _Value) -> _Value:
        return _Value(*(frozenset().union(*sets) for sets in zip(*facts, strict=True)))

    def of_results(self, path: Path, equation: Equation, operands: list[_Value]) -> _Value:
        names, everything = _step_names(equation, operands), self.joined(*operands)
        if names[0] in _UNREMARKABLE:
            return everything
        for ending in _ENDINGS:
            if ending.step in names and all(map(_ends_with, operands, ending.trails)):
                self.found.add(ending)
        trails = frozenset((*trail, names[0])[-_TRAIL_LENGTH:] for trail in everything.trails)
        if names[0] != "reduce_sum":
            return _Value(trails)
        (shape,) = shapes_of(equation.invars)
        return _Value(trails, frozenset({math.prod(shape[i] for i in equation.params["axes"])}))


def functions_reached(program: Program, followed: Sequence[bool]) -> list[str]:
    """The functions through whose steps the data of the flagged arguments goes."""
    search = _Search()
    search.run(program, [_Value(frozenset({()})) if flag else _Value() for flag in followed])
    return [name for x in _ENDINGS if x in search.found for name in x.functions.split()]


def _has_own_rule(cls: type, name: str) -> bool:
    """A rule that names the function. One for a trait holds for each of its parts as well."""
    snapshot = table.current
    refs = [kind.ref for kind in snapshot.lineage(cls)]
    handlers = [
        rule.handler
        for ref in refs
        if (rule := snapshot.rules.get((ref, name))) and rule.support != "refuses"
    ]
    firsts = [signature.types[0] for signature in snapshot.signatures.get(name, {})]
    return any(inspect.unwrap(handler) is not derived for handler in handlers) or any(
        table.same_type(first, ref) for first in firsts for ref in refs
    )


def _has_blanket_rule(cls: type) -> bool:
    snapshot = table.current
    targets = None, CATALOG["mean"].family
    return any((kind.ref, x) in snapshot.rules for kind in snapshot.lineage(cls) for x in targets)


def _counts_every_element(x: Any) -> bool:
    """Whether its mean is seen to be its sum over its size. Traced values show nothing."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(x)):
        return False
    with on_host(), unreported("allow"):
        return bool(np.allclose(np.mean(x), np.sum(x) / np.size(x), rtol=1e-4))


def check_meaning(program: Program, operands: Sequence[Any]) -> None:
    """Raise if a wrapper's data goes through the steps of a function that it has a rule for."""
    for place, operand in enumerate(operands):
        if (wrapper := extend.find_wrapper(operand)) is None:
            continue
        cls = type(wrapper)
        reached = functions_reached(program, [i == place for i in range(len(operands))])
        own = [name for name in reached if _has_own_rule(cls, name)]
        if not own and "mean" in reached and _has_blanket_rule(cls):
            own = [] if _counts_every_element(wrapper) else ["mean"]
        if own:
            name = cls.__name__
            raise DispatchError(
                f"np.lift({name}): {name} has its own rule for np.{own[0]}, and this program takes "
                f"its data through the steps into which JAX breaks that function. The result could "
                f"lose the type's meaning. Call np.{own[0]} outside the lifted function, or pass "
                f"what the {name} holds."
            )
