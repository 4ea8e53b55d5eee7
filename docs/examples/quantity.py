"""A quantity with units: a wrapper type. It has no dense form, so a unit is never dropped."""

from dataclasses import dataclass, field

import jax

import jnpdispatch as np
from jnpdispatch import extend


@extend.container(layer="wrapper", remedy="Take .value if the unit does not matter.")
@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Quantity(extend.Operators):
    value: jax.Array
    unit: tuple = field(metadata={"static": True})  # the powers of metre, kilogram and second


def unit_of(x):
    return x.unit if isinstance(x, Quantity) else (0, 0, 0)


def data_of(call):
    return [x for x, role in zip(call.operands, call.roles, strict=True) if role is extend.DATA]


def on_values(call):
    if any(
        isinstance(x, Quantity) and not any(x is y for y in data_of(call)) for x in call.operands
    ):
        raise call.error("a mask, an index or an exponent cannot have a unit.")
    return call.map(lambda q: q.value)


def with_unit(call, unit):
    return jax.tree.map(lambda x: Quantity(x, unit), on_values(call), is_leaf=extend.is_container)


def common_unit(call):
    units = set(map(unit_of, data_of(call)))
    if len(units) > 1:
        raise call.error(f"the units differ: {sorted(units)}. Convert them first.")
    return units.pop()


@extend.rule(Quantity, extend.HOMOGENEOUS, np.astype, note="keeps the unit.")
def keep_unit(call):
    return with_unit(call, common_unit(call))


@extend.rule(Quantity, extend.SCALE_INVARIANT, np.result_type, note="has no unit.")
def drop_unit(call):
    common_unit(call)
    return on_values(call)


@extend.rule(Quantity, extend.MULTILINEAR, note="multiplies the units.")
def multiply_units(call):
    return with_unit(call, tuple(map(sum, zip(*map(unit_of, data_of(call)), strict=True))))


@extend.rule(Quantity, np.divide, note="divides the units.")
def divide_units(call):
    above, below = map(unit_of, call.operands)
    return with_unit(call, tuple(a - b for a, b in zip(above, below, strict=True)))


@extend.rule(Quantity, np.square, np.sqrt, np.power, note="raises the unit to the power.")
def raise_unit(call):
    power = {"square": 2, "sqrt": 0.5}.get(call.name) or call.operands[1]
    if not isinstance(power, int | float):
        return NotImplemented
    return with_unit(call, tuple(power * p for p in call.operands[0].unit))


extend.derive(Quantity, np.sum)  # the norms
