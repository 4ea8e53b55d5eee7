"""A ragged array: a wrapper type whose rows have different lengths, and are stored end to end."""

from dataclasses import dataclass, field
from functools import partial

import jax
import numpy

import jnpdispatch as np
from jnpdispatch import extend


@extend.container(layer="wrapper", remedy="Take .values, which are all the rows end to end.")
@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Ragged(extend.Operators):
    values: jax.Array  # leading axes are batch axes, such as jax.vmap adds
    lengths: tuple = field(metadata={"static": True})
    shape = property(lambda r: (*r.values.shape[:-1], len(r.lengths), max(r.lengths)))
    dtype = property(lambda r: r.values.dtype)


@extend.rule(Ragged, extend.ELEMENTWISE, note="takes scalars, and rows of the same lengths.")
def elementwise(call):
    if any(np.ndim(x) for x in call.operands if not isinstance(x, Ragged)):
        return NotImplemented
    lengths, *others = {x.lengths for x in call.operands if isinstance(x, Ragged)}
    if others:
        raise call.error(f"the rows' lengths differ: {lengths} and {others[0]}.")
    return jax.tree.map(lambda x: Ragged(x, lengths), call.map(lambda r: r.values))


@extend.rule(Ragged, np.sum, np.mean, np.max, note="goes over each row, or over everything.")
def reduce_rows(call):
    r, axis = call.operands[0], call.options.axis
    if not call.uses_only("axis") or r.ndim != 2 or axis not in (None, 1, -1):
        return NotImplemented
    if axis is None:
        return call.func(r.values)
    rows = numpy.repeat(numpy.arange(len(r.lengths)), r.lengths)
    if call.name == "max":
        return jax.ops.segment_max(r.values, rows, len(r.lengths))
    sums = jax.ops.segment_sum(r.values * 1, rows, len(r.lengths))  # booleans become integers
    return sums / np.array(r.lengths) if call.name == "mean" else sums


class ListsOfRows:
    """The reference: NumPy's functions on a Python list of rows, one row at a time."""

    def __getattr__(self, name):
        function = getattr(numpy, name)

        def elementwise(*operands):
            count = max(len(x) for x in operands if isinstance(x, list))
            lists = [x if isinstance(x, list) else [x] * count for x in operands]
            rows = list(map(function, *lists))
            return list(zip(*rows, strict=True)) if function.nout > 1 else rows

        def reduction(rows, axis=None):
            if axis is None:
                return function(numpy.concatenate(rows))
            return numpy.array([function(row) for row in rows])

        if name in ("sum", "mean", "max"):
            return reduction
        return elementwise if isinstance(function, numpy.ufunc) else None


def make(values):
    lengths = (4, 1, 3, 2)
    if values.shape != (4, 4):
        return None
    return Ragged(np.concatenate([values[i, :n] for i, n in enumerate(lengths)]), lengths)


def to_rows(r):
    return numpy.split(numpy.asarray(r.values), numpy.cumsum(r.lengths)[:-1])


check = partial(np.testing.check_container, make, reference=(ListsOfRows(), to_rows))

if __name__ == "__main__":
    print(check())
