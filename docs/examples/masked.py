"""A masked array: a wrapper type. A masked element takes no part in a reduction."""

from dataclasses import dataclass
from functools import reduce

import jax
import numpy

import jnpdispatch as np
from jnpdispatch import extend


@extend.container(layer="wrapper", remedy="Use np.where(x.mask, fill, x.data) for a plain array.")
@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Masked(extend.Operators):
    data: jax.Array
    mask: jax.Array  # true where an element is missing
    shape = property(lambda self: self.data.shape)
    dtype = property(lambda self: self.data.dtype)


def mask_of(x):
    return x.mask if isinstance(x, Masked) else np.zeros(np.shape(x), bool)


@extend.rule(Masked, extend.ELEMENTWISE, note="is masked where any operand is.")
def elementwise(call):
    if extend.MASK in call.roles:  # np.where and np.select read only some of their operands
        return NotImplemented
    mask = reduce(np.logical_or, map(mask_of, call.operands))
    # Whatever lies under the mask is replaced, so that it cannot put NaN into a gradient.
    results = call.map(lambda m: np.where(m.mask, np.ones((), m.dtype), m.data))
    return jax.tree.map(lambda x: Masked(x, np.broadcast_to(mask, x.shape)), results)


@extend.rule(Masked, np.transpose, np.reshape, np.broadcast_to, np.flip, np.concatenate)
def move(call):
    return Masked(call.map(lambda m: m.data), call.apply(map(mask_of, call.operands)))


@extend.rule(Masked, np.sum, np.prod, np.mean, np.var, np.std, np.max, np.min, np.any, np.all)
def reduce_the_rest(call):
    if not call.uses_only("axis", "keepdims"):
        return NotImplemented
    m = call.operands[0]
    over = {"axis": call.options.axis, "keepdims": call.options.keepdims}
    # An extreme over a mask needs a value to start from. The opposite extreme does no harm.
    opposite = {"max": np.min, "min": np.max}.get(call.name)
    start = {"initial": opposite(m.data)} if opposite else {}
    return Masked(call.func(m.data, where=~m.mask, **over, **start), np.all(m.mask, **over))


def make(values):
    every_third = np.arange(values.size).reshape(values.shape) % 3 == 1
    return Masked(np.asarray(values), every_third)


def to_numpy(m):
    return numpy.ma.array(m.data, mask=m.mask)


def check(**options):
    # numpy.ma also masks what lies outside a function's domain, where this type gives NaN.
    return np.testing.check_container(
        make, reference=(numpy.ma, to_numpy), skip=["arccosh"], **options
    )


if __name__ == "__main__":
    print(check())
