"""The algebra of maps. Nothing is evaluated until a map meets a dense operand."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy

from jnpdispatch import extend
from jnpdispatch.extend import Call
from jnpdispatch.extend import namespace as np

from . import diagonals, parts
from .conversion import as_map, flat
from .map import LinearMap, Outline, inexact
from .selection import is_traced, selection
from .spaces import Space, Vector, has_blocks, in_blocks, result_space

rule = functools.partial(extend.rule, LinearMap)


def _is_scalar(x: object) -> bool:
    return not extend.is_container(x) and not np.ndim(x)


def _as_maps(call: Call, operands: Sequence[object]) -> list[LinearMap] | None:
    if any(has_blocks(x) or np.ndim(x) != 2 for x in operands):
        return None
    return [as_map(x, str(call)) for x in operands]


def _common(call: Call, spaces: Sequence[Space]) -> Space:
    found = spaces[0]
    for space in spaces[1:]:
        if (merged := found.merged(space)) is None:
            remedy = " To pair their elements in order, set the shapes with np.lazy.aslinear."
            raise call.error(
                f"the shapes {found} and {space} do not fit." + remedy * (found.size == space.size),
                TypeError,
            )
        found = merged
    return found


def _built(part: parts.Part, outline: Outline, who: str) -> LinearMap:
    return LinearMap._new(parts.within_limits(part, who), outline)


def shared_assumption(maps: Sequence[LinearMap]) -> str | None:
    given = {a._outline.assume_a for a in maps}
    return None if None in given else "her" if "her" in given else "pos"


def _scaled(a: LinearMap, factor: jax.typing.ArrayLike, who: str) -> LinearMap:
    dtype = jnp.result_type(a.dtype, factor)
    assume_a = None if jnp.iscomplexobj(factor) else a._outline.assume_a
    if assume_a and not (isinstance(factor, int | float) and factor > 0):
        assume_a = "her"
    part = parts.Scaled(a.shape, a._part, jnp.asarray(factor, dtype))
    return _built(part, a._outline._replace(dtype=dtype, assume_a=assume_a), who)


@rule("multiply", "divide", "negative", "positive", note="with a scalar, gives a map.")
def scale(call: Call) -> LinearMap:
    a, *others = call.operands[:: 1 if isinstance(call.operands[0], LinearMap) else -1]
    if not others:
        return _scaled(a, -1, str(call)) if call.name == "negative" else a  # type: ignore[no-any-return]
    if not _is_scalar(others[0]) or (call.name == "divide" and call.operands[0] is not a):
        return NotImplemented  # type: ignore[no-any-return]
    if call.name == "multiply":
        return _scaled(a, others[0], str(call))
    return _scaled(a, 1 / jnp.asarray(others[0], jnp.result_type(a.dtype, others[0])), str(call))


@rule("add", "subtract", note="with a matrix of the same shape, gives a map.")
def add(call: Call) -> LinearMap:
    first, second = call.operands
    if isinstance(first, int) and first == 0:  # where Python's sum starts
        return second if call.name == "add" else -second  # type: ignore[no-any-return]
    if not (maps := _as_maps(call, call.operands)):
        return NotImplemented  # type: ignore[no-any-return]
    a, b = maps
    if a.shape != b.shape:
        call.abstract()  # an error, unless they broadcast
        return NotImplemented  # type: ignore[no-any-return]
    b = b if call.name == "add" else _scaled(b, -1, str(call))
    outputs = _common(call, [a._outline.outputs, b._outline.outputs])
    inputs = _common(call, [a._outline.inputs, b._outline.inputs])
    outline = Outline(outputs, inputs, inexact(a.dtype, b.dtype), shared_assumption(maps))
    return _built(parts.chain(parts.Sum, a.shape, a._part, b._part), outline, str(call))


def _composed(call: Call, a: LinearMap, b: LinearMap) -> LinearMap:
    middle = _common(call, [a._outline.inputs, b._outline.outputs])
    # A square, flat matrix passes the other's shape on.
    outputs, inputs = (
        middle if x._outline.inputs == x._outline.outputs and own.is_flat else own
        for x, own in ((a, a._outline.outputs), (b, b._outline.inputs))
    )
    part = parts.chain(parts.Product, (a.shape[0], b.shape[1]), a._part, b._part)
    return _built(part, Outline(outputs, inputs, inexact(a.dtype, b.dtype)), str(call))


def _is_factor(x: object, beside: LinearMap, who: str) -> bool:
    """Whether it is a matrix to keep as it is, and neither data nor a view of data."""
    if isinstance(x, LinearMap):
        return True
    if not extend.is_container(x) or has_blocks(x) or hasattr(x, "__jax_array__"):
        return False
    return np.ndim(x) == 2 and not beside._outline.inputs.holds(x, who)


@rule("matmul", note="applies the map, or with a map or a sparse matrix gives a map.")
def matmul(call: Call) -> Vector:
    (left, right), who = call.operands, str(call)
    if not call.uses_only("precision", "preferred_element_type"):
        return NotImplemented
    if isinstance(left, LinearMap) and not _is_factor(right, left, who):
        found = left._product(right, who)
    elif isinstance(left, LinearMap) or _is_factor(left, right.T, who):
        found = _composed(call, as_map(left, who), as_map(right, who))
    elif result_space(right._outline.outputs, right._outline.inputs, left, who):
        found = right.T._product(left, who)
    else:
        found = np.transpose(right.T._product(np.transpose(left), who))
    dtype = call.options.preferred_element_type
    return found if dtype is None else np.astype(found, dtype)


@rule("dot", note="is the same as ``matmul``.")
def dot(call: Call) -> Vector:
    if any(map(_is_scalar, call.operands)):
        return np.multiply(*call.operands)
    is_batch = any(not has_blocks(x) and np.ndim(x) > 2 for x in call.operands)
    return NotImplemented if is_batch else matmul(call)


@rule(
    *sorted(set(extend.PRODUCTS) - {"matmul", "dot"}),
    note="over one axis of the map, with a dense array, applies the map.",
)
def contract(call: Call) -> jax.Array:
    einsum = extend.as_einsum(call)
    if einsum is None or len(einsum.operands) != 2:
        return NotImplemented  # type: ignore[no-any-return]
    pairs = list(zip(einsum.operands, einsum.inputs, strict=True))
    (a, own), (x, letters) = pairs[:: 1 if isinstance(pairs[0][0], LinearMap) else -1]
    if not isinstance(a, LinearMap) or len(own) != 2:  # it was flattened
        return NotImplemented  # type: ignore[no-any-return]
    a, kept, summed = (a, own[0], own[1]) if own[0] in einsum.output else (a.T, own[1], own[0])
    others = letters.replace(summed, "", 1)
    is_plain = summed in letters and len({kept, summed, *others}) == len(others) + 2
    if extend.is_container(x) or not is_plain or set(einsum.output) != {kept, *others}:
        return NotImplemented  # type: ignore[no-any-return]
    x = jnp.moveaxis(x, letters.index(summed), 0)
    y = flat(a._part, a.dtype)._product(x.reshape(len(x), x[:1].size), str(call))
    y = y.reshape(len(y), *x.shape[1:])
    return jnp.einsum(f"{kept}{others}->{einsum.output}", y).astype(einsum.result.dtype)


@rule("transpose", note="gives a map.")
def transpose(call: Call) -> LinearMap:
    (a,), axes = call.operands, call.options.axes
    call.abstract()
    return a.T if axes is None or axes[0] % 2 else a  # type: ignore[no-any-return]


@rule("conjugate", note="gives a map.")
def conjugate(call: Call) -> LinearMap:
    return call.operands[0]._conjugated()  # type: ignore[no-any-return]


@rule("real", "imag", note="gives a map.")
def real(call: Call) -> LinearMap:
    (a,), who = call.operands, str(call)
    if not np.iscomplexobj(a):
        return a if call.name == "real" else np.zeros_like(a)  # type: ignore[no-any-return]
    a = a if call.name == "real" else _scaled(a, -1j, who)
    outline = a._outline._replace(dtype=jnp.finfo(a.dtype).dtype)
    return _built(parts.RealPart(a.shape, a._part), outline, who)


@rule("sum", "mean", note="is a product with ones.")
def total(call: Call) -> jax.Array:
    if not call.uses_only("axis", "keepdims", "dtype"):
        return NotImplemented  # type: ignore[no-any-return]
    (a,), result = call.operands, call.abstract()
    axes = call.options.all_axes(2)
    is_narrowed = jnp.promote_types(a.dtype, result.dtype) != result.dtype
    if not axes or is_narrowed:
        return NotImplemented  # type: ignore[no-any-return]
    if 1 not in axes and parts.lacks_adjoint(a._part):
        return NotImplemented  # type: ignore[no-any-return]
    a = a if 1 in axes else a.T
    ones = jnp.ones(a.shape[1], extend.accumulator(result.dtype))
    sums = flat(a._part, a.dtype)._product(ones, str(call))
    sums = sums.sum() if len(axes) == 2 else sums
    if call.name == "mean":
        sums = sums / float(a.shape[1] * (a.shape[0] if len(axes) == 2 else 1))
    return sums.reshape(result.shape).astype(result.dtype)  # type: ignore[no-any-return]


@rule(extend.getitem, note="gives a map for concrete rows and columns, or one of them as a vector.")
def getitem(call: Call) -> LinearMap | jax.Array:
    (a, *_), index, who = call.operands, call.options.index, str(call)
    if not isinstance(a, LinearMap) or is_traced(index):
        return NotImplemented  # type: ignore[no-any-return]
    items = [item for item in extend.expand_index(index, a.shape) if item is not ...]
    are_arrays = [isinstance(item, numpy.ndarray) and item.ndim == 1 for item in items]
    are_plain = [type(item) in (int, slice) for item in items]
    if len(items) != 2 or all(are_arrays) or sum(are_arrays + are_plain) < 2:
        return NotImplemented  # type: ignore[no-any-return]

    def of_rows(a: LinearMap, item: object) -> LinearMap:
        if isinstance(item, slice) and item == slice(None):
            return a
        rows, _ = selection(a.shape[:1], item, who)
        outline = Outline(Space.of_shape(rows.shape[0]), a._outline.inputs, a.dtype)
        return _built(parts.product(rows, a._part), outline, who)

    found = of_rows(of_rows(a, items[0]).T, items[1]).T
    lines = tuple(axis for axis, item in enumerate(items) if isinstance(item, int))
    return np.sum(found, lines) if lines else found  # type: ignore[no-any-return]


@rule("astype", note="to a dtype that can hold it, gives a map.")
def astype(call: Call) -> LinearMap:
    (a,), dtype = call.operands, call.abstract().dtype
    if not call.uses_only("dtype", "copy") or jnp.promote_types(a.dtype, dtype) != dtype:
        return NotImplemented  # type: ignore[no-any-return]
    return a._with(dtype=dtype)  # type: ignore[no-any-return]


@rule("reshape", note="to its own shape, is the map.")
def reshape(call: Call) -> LinearMap:
    (a,) = call.operands
    return a if call.abstract().shape == a.shape else NotImplemented  # type: ignore[no-any-return]


@rule("zeros_like", note="gives a map.")
def zeros_like(call: Call) -> LinearMap:
    (a,), result = call.operands, call.abstract()
    if (
        not call.uses_only("dtype", "shape")
        or result.ndim != 2
        or inexact(result.dtype) != result.dtype
    ):
        return NotImplemented  # type: ignore[no-any-return]
    zero = flat(parts.Zero(result.shape), result.dtype)
    is_alike = call.options.shape is None
    return zero._with(outputs=a._outline.outputs, inputs=a._outline.inputs) if is_alike else zero


def kron_of(maps: Sequence[LinearMap]) -> LinearMap:
    part = parts.within_limits(parts.kron(*(a._part for a in maps)), "np.kron")
    found = flat(part, inexact(*(a.dtype for a in maps)))
    return found._with(assume_a=shared_assumption(maps))


@rule("kron", note="gives a map.")
def kron(call: Call) -> LinearMap:
    if not (maps := _as_maps(call, call.operands)):
        return NotImplemented  # type: ignore[no-any-return]
    return kron_of(maps)


@rule("concatenate", note="gives a map, whose results or operands have a block for each.")
def concatenate(call: Call) -> LinearMap:
    is_listed = not extend.is_container(call.get(call.operand_names[0]))
    maps = _as_maps(call, call.operands) if is_listed and call.uses_only("axis") else None
    if not maps or call.options.axis is None:
        return NotImplemented  # type: ignore[no-any-return]
    shape, axis = call.abstract().shape, call.options.one_axis(2)
    if len(maps) == 1:
        return maps[0]
    outputs, inputs = [a._outline.outputs for a in maps], [a._outline.inputs for a in maps]
    outline = Outline(
        _common(call, outputs) if axis else in_blocks(outputs),
        in_blocks(inputs) if axis else _common(call, inputs),
        inexact(*(a.dtype for a in maps)),
    )
    return _built(parts.Stack(shape, tuple(a._part for a in maps), axis), outline, str(call))


@rule("diagonal", note="is read from the parts, unless one is a function.")
def diagonal(call: Call) -> jax.Array:
    (a,), result = call.operands, call.abstract()
    is_main = isinstance(call.options.offset, int) and call.options.offset == 0
    found = diagonals.diagonal(a) if is_main else None
    return NotImplemented if found is None else found.astype(result.dtype)  # type: ignore[no-any-return]


@rule("linalg.lstsq", note="is made dense, and its vectors keep their shapes.")
def lstsq(call: Call) -> tuple[Vector, ...]:
    (a, b), who = call.operands, str(call)
    if not isinstance(a, LinearMap):
        return NotImplemented  # type: ignore[no-any-return]
    outputs, inputs, *_ = a._outline
    if (space := result_space(outputs, inputs, b, who)) is None:
        return NotImplemented  # type: ignore[no-any-return]
    extend.check_policy(call, [a], a)
    x, *others = call.apply([np.to_dense(a), outputs.flat(b, who)])
    return space.shaped(x, b), *others


extend.derive(LinearMap, "transpose", "reshape", "concatenate", "diagonal", "matmul")
