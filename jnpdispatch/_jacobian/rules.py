"""What the results of a primitive depend on, given its operands.

The program is a derivative, so only linear primitives need a rule. A rule returns a relation for
each result, or None to be treated as dense, as a primitive with no rule is.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy
from jax import lax

from jnpdispatch.containers.linear import correlation
from jnpdispatch.containers.sparse.coordinates import Indices, Shape, join
from jnpdispatch.containers.sparse.kernels import forms

from .relations import (
    Relation,
    check_size,
    compose,
    grouped,
    merge,
    numbered,
    of_pairs,
    pick,
    stack,
    union,
)
from .values import Value

Results = list[Relation | None] | None
Rule = Callable[..., Results]  # of the equation, and a Value for each operand

_POOLS = "reduce_window_sum select_and_gather_add"
_WINDOW = "window_dimensions window_strides padding base_dilation window_dilation"
_SCATTERS = "scatter scatter-add scatter-sub scatter-mul"

_RULES: dict[str, Rule] = {}


def apply(equation: Any, operands: Sequence[Value]) -> Results:
    if all(0 in getattr(x.aval, "shape", ()) for x in equation.outvars):
        return [None] * len(equation.outvars)
    rule = _RULES.get(equation.primitive.name)
    return rule(equation, *operands) if rule else None


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _shape(equation: Any) -> Shape:
    return tuple(equation.outvars[0].aval.shape)


def dense(operands: Sequence[Value], shapes: Sequence[Shape]) -> list[Relation | None]:
    """Integers count too: a call to the host sends the bits of its floating-point operands."""
    merged = union(
        merge(x.depends, numpy.zeros(x.size, int)) for x in operands if x.depends is not None
    )
    return [pick(merged, numpy.broadcast_to(0, shape)) for shape in shapes]


def _broadcast(x: Value, shape: Shape, where: Indices | None = None) -> Relation | None:
    if x.depends is None or (where is None and x.shape == shape):
        return x.depends
    labels = numpy.broadcast_to(numbered(x.shape), shape)
    return pick(x.depends, labels if where is None else numpy.where(where, labels, -1))


@_rule("""add add_any sub neg div real imag conj complex convert_element_type reduce_precision copy
    copy_p sharding_constraint reshard pvary name stop_gradient""")
def _elementwise(equation: Any, *operands: Value) -> Results:
    return [union(_broadcast(x, _shape(equation)) for x in operands)]


@_rule("optimization_barrier device_put")
def _each_as_it_is(equation: Any, *operands: Value) -> Results:
    return [x.depends for x in operands]


@_rule("mul")
def _multiply(equation: Any, a: Value, b: Value) -> Results:
    def nonzero(x: Value) -> Any:
        return x.known() != 0 if x.constant and x.constant.is_exact else None

    pairs = [(x, y) for x, y in ((a, b), (b, a)) if x.depends is not None]
    return [union(_broadcast(x, _shape(equation), nonzero(y)) for x, y in pairs)]


@_rule("select_n")
def _select(equation: Any, which: Value, *cases: Value) -> Results:
    # A condition on floating-point data may be one on a parameter, which can change.
    chosen = which.known() if which.constant and which.constant.is_exact else None
    where = [None if chosen is None else chosen == i for i in range(len(cases))]
    return [union(map(_broadcast, cases, itertools.repeat(_shape(equation)), where))]


def _in_numpy(equation: Any, x: Indices, *others: Indices) -> Any:
    """The commonest moves, which JAX would compile for each shape. None for any other."""
    params, shape = equation.params, _shape(equation)
    match equation.primitive.name:
        case "broadcast_in_dim":
            kept = params["broadcast_dimensions"]  # in any order
            new = [i for i in range(len(shape)) if i not in kept]
            ordered = x.transpose(numpy.argsort(kept))
            return numpy.broadcast_to(numpy.expand_dims(ordered, new), shape)
        case "concatenate":
            return numpy.concatenate([x, *others], params["dimension"])
        case "rev":
            return numpy.flip(x, params["dimensions"])
        case "slice":
            steps = params["strides"] or [1] * x.ndim
            spans: Any = *map(slice, params["start_indices"], params["limit_indices"], steps), ...
            return x[spans]
        case "transpose":
            return x.transpose(params["permutation"])
    return None


def _moved(equation: Any, data: Sequence[Value], *indices: Any) -> list[Relation | None]:
    """Run the primitive itself on labels, counted from 1 so that its padding is no label."""
    sizes = [x.size for x in data]
    check_size(sum(sizes))
    starts = itertools.accumulate(sizes, initial=1)
    labels = [
        numbered(x.shape) + numpy.int32(start) for x, start in zip(data, starts, strict=False)
    ]
    if equation.primitive.name == "scatter":
        labels, indices = labels[:1], (*indices, labels[1])
    if (moved := _in_numpy(equation, *labels)) is None:
        moved = equation.primitive.bind(*labels, *indices, **equation.params)
    whole = stack([x.depends for x in data], sizes)
    return [pick(whole, numpy.asarray(x) - 1) for x in jax.tree.leaves(moved)]


@_rule("broadcast_in_dim concatenate pad rev slice split stack tile transpose unstack")
def _move(equation: Any, *operands: Value) -> Results:
    return _moved(equation, operands)


@_rule("reshape squeeze")
def _reshape(equation: Any, x: Value) -> Results:
    keeps_order = equation.primitive.name == "squeeze" or equation.params["dimensions"] is None
    return [x.depends] if keeps_order else _moved(equation, [x])


def _mixed(x: Value, axes: Sequence[int]) -> Value:
    """As if each element could be any other along these axes."""
    if x.depends is None or not axes:
        return x
    labels = grouped(x.shape, axes)
    return Value(x.shape, pick(merge(x.depends, labels), labels))


def _taken(equation: Any, x: Value, axes: Sequence[int], *indices: Any, **changes: Any) -> Results:
    """A read whose indices along ``axes`` are unknown, and given as zeros."""
    labels = grouped(x.shape, axes)
    found = equation.primitive.bind(labels + 1, *indices, **equation.params | changes)
    return [pick(merge(x.depends, labels) if axes else x.depends, numpy.asarray(found) - 1)]


def _known_or_zero(equation: Any, operands: Sequence[Value], first: int) -> list[Any]:
    dtypes = (x.aval.dtype for x in equation.invars[first:])
    return [
        x.known() if x.constant else numpy.zeros(x.shape, dtype)
        for x, dtype in zip(operands, dtypes, strict=False)
    ]


@_rule("dynamic_slice")
def _dynamic_slice(equation: Any, x: Value, *starts: Value) -> Results:
    sizes = _shape(equation)
    axes = [i for i, start in enumerate(starts) if not start.constant and sizes[i] < x.shape[i]]
    return _taken(equation, x, axes, *_known_or_zero(equation, starts, 1))


@_rule("gather")
def _gather(equation: Any, x: Value, indices: Value) -> Results:
    axes = () if indices.constant else equation.params["dimension_numbers"].start_index_map
    return _taken(equation, x, axes, *_known_or_zero(equation, [indices], 1), fill_value=0)


@_rule("dynamic_update_slice")
def _dynamic_update(equation: Any, x: Value, update: Value, *starts: Value) -> Results:
    axes = [i for i, s in enumerate(starts) if not s.constant and update.shape[i] < x.shape[i]]
    indices = _known_or_zero(equation, starts, 2)
    if not axes:
        return _moved(equation, [x, update], *indices)
    if update.depends is None:
        return [x.depends]
    (placed,) = _moved(equation, [Value(x.shape), update], *indices)
    return [union([x.depends, _mixed(Value(x.shape, placed), axes).depends])]


@_rule(_SCATTERS)
def _scatter(equation: Any, x: Value, indices: Value, updates: Value) -> Results:
    params, (at,) = equation.params, _known_or_zero(equation, [indices], 1)
    numbers = params["dimension_numbers"]
    if equation.primitive.name == "scatter" and indices.constant and params["unique_indices"]:
        return _moved(equation, [x, updates], at)
    if updates.depends is None:
        return [x.depends]

    # Where each update goes is what the transpose reads.
    def add(updates: Any) -> Any:
        zeros = jnp.zeros(x.shape, updates.dtype)
        return lax.scatter_add(zeros, at, updates, numbers, mode=params["mode"])

    with jax.enable_x64(True):
        read = jax.linear_transpose(add, jax.ShapeDtypeStruct(updates.shape, numpy.float64))
        targets = numpy.asarray(read(numbered(x.shape) + 1.0)[0]).astype(int) - 1
    added = Value(x.shape, merge(updates.depends, targets, x.size))
    axes = () if indices.constant else numbers.scatter_dims_to_operand_dims
    return [union([x.depends, _mixed(added, axes).depends])]


@_rule("reduce_sum")
def _sum(equation: Any, x: Value) -> Results:
    return [
        merge(x.depends, grouped(x.shape, equation.params["axes"]), math.prod(_shape(equation)))
    ]


@_rule("cumsum")
def _cumulative(equation: Any, x: Value) -> Results:
    labels = numpy.moveaxis(numbered(x.shape), equation.params["axis"], -1)
    check_size(x.size * labels.shape[-1] // 2)
    later, earlier = numpy.tril_indices(labels.shape[-1])[
        :: -1 if equation.params["reverse"] else 1
    ]
    return [compose(of_pairs(labels[..., later], labels[..., earlier], (x.size,) * 2), x.depends)]


def _across(x: Value, axes: Sequence[int], shape: Shape) -> Relation | None:
    """Each result depends on all of ``x`` along these axes, whose lengths may change."""
    if x.depends is None:
        return None
    return pick(merge(x.depends, grouped(x.shape, axes)), grouped(shape, axes))


@_rule("fft")
def _fft(equation: Any, x: Value) -> Results:
    return [_across(x, range(-len(equation.params["fft_lengths"]), 0), _shape(equation))]


@_rule("triangular_solve")
def _triangular_solve(equation: Any, a: Value, b: Value) -> Results:
    axis = -2 if equation.params["left_side"] else -1
    return [_across(b, [axis], b.shape)] if a.depends is None else None


def _as_matrices(labels: Indices, batch: Sequence[int], summed: Sequence[int]) -> Indices:
    """With three axes: the batch, what is summed, and the rest."""
    groups = batch, summed, [i for i in range(labels.ndim) if i not in (*batch, *summed)]
    sizes = [math.prod(labels.shape[i] for i in group) for group in groups]
    return labels.transpose([*itertools.chain(*groups)]).reshape(sizes)


@_rule("dot_general")
def _dot(equation: Any, *operands: Value) -> Results:
    summed, batch = equation.params["dimension_numbers"]
    labels = [_as_matrices(numbered(x.shape), batch[i], summed[i]) for i, x in enumerate(operands)]
    results = numbered((len(labels[0]), labels[0].shape[2], labels[1].shape[2]))

    def through(side: int) -> Relation | None:
        x, own, factor = operands[side], labels[side], operands[1 - side]
        if x.depends is None:
            return None
        targets, values = results.swapaxes(1, 2) if side == 0 else results, factor.known()
        if values is None or values.all():
            lines = numbered(own.shape[::2])[:, None]
            merged = compose(of_pairs(lines, own, (lines.size, x.size)), x.depends)
            spread = numpy.broadcast_to(lines, targets.shape)
            return pick(merged, spread.swapaxes(1, 2) if side == 0 else spread)
        items, inner, outer = numpy.nonzero(values.ravel()[labels[1 - side]])
        check_size(len(items) * own.shape[2])
        local = of_pairs(targets[items, outer], own[items, inner], (results.size, x.size))
        return compose(local, x.depends)

    return [union(map(through, (0, 1)))]


def _windows(labels: Indices, sizes: Any, strides: Any, padding: Any, gaps: Any, steps: Any) -> Any:
    """The labels in each window over the last axes, on as many new axes."""
    leading = labels.ndim - len(sizes)
    widths = [(low, high, gap - 1) for (low, high), gap in zip(padding, gaps, strict=True)]
    padded = lax.pad(labels, labels.dtype.type(-1), [(0, 0, 0)] * leading + widths)
    spans = [(size - 1) * step + 1 for size, step in zip(sizes, steps, strict=True)]
    axes: Any = tuple(range(leading, labels.ndim))
    found: Any = numpy.lib.stride_tricks.sliding_window_view(numpy.asarray(padded), spans, axes)
    return found[(..., *(slice(None, None, step) for step in (*strides, *steps)))]


@_rule(_POOLS)
def _pool(equation: Any, x: Value, *compared: Value) -> Results:
    if any(each.depends is not None for each in compared):
        return None
    windows = _windows(numbered(x.shape), *map(equation.params.get, _WINDOW.split()))
    results = numbered(_shape(equation))
    local = of_pairs(results[(..., *[None] * len(x.shape))], windows, (results.size, x.size))
    return [compose(local, x.depends)]


@_rule("conv_general_dilated")
def _convolve(equation: Any, x: Value, kernel: Value) -> Results:
    params = equation.params
    if kernel.depends is not None or params["batch_group_count"] != 1:
        return None
    x_axes, kernel_axes, result_axes = params["dimension_numbers"]
    weights = kernel.known() if kernel.constant else numpy.ones(kernel.shape, bool)
    weights = numpy.transpose(weights, kernel_axes)  # type: ignore[arg-type]
    geometry = map(params.get, ("window_strides", "padding", "lhs_dilation", "rhs_dilation"))
    windows = _windows(numbered(x.shape).transpose(x_axes), weights.shape[2:], *geometry)
    results = numbered(_shape(equation)).transpose(result_axes)
    outputs, inputs, *offsets = numpy.nonzero(weights)
    check_size(len(outputs) * results.size // len(weights))
    inputs += outputs // (len(weights) // params["feature_group_count"]) * weights.shape[1]
    sources = numpy.moveaxis(windows, 1, -len(offsets) - 1)[(..., inputs, *offsets)]
    targets = numpy.moveaxis(results, 1, -1)[..., outputs]
    return [compose(of_pairs(targets, sources, (results.size, x.size)), x.depends)]


@_rule(correlation.NAME)
def _shifted_sum(equation: Any, weights: Value, x: Value) -> Results:
    window, results = equation.params["window"], numbered(_shape(equation))
    rank = len(window.margins)
    taps = weights.shape[-rank:]
    check_size(results.size * math.prod(taps))
    extended = numpy.asarray(window.extended(numbered(x.shape) + 1)) - 1
    of_x = _windows(extended, taps, (1,) * rank, [(0, 0)] * rank, (1,) * rank, (1,) * rank)
    of_weights = numbered(weights.shape).reshape(weights.shape[:-rank] + (1,) * rank + taps)
    targets = results.reshape(results.shape + (1,) * rank)
    return [
        union(
            compose(of_pairs(targets, labels, (results.size, operand.size)), operand.depends)
            for operand, labels in ((weights, of_weights), (x, of_x))
            if operand.depends is not None
        )
    ]


def _terms(form: forms.Form, indices: Sequence[Value]) -> Sequence[Indices] | None:
    """For each scalar product of one of our forms, its index in the three roles."""
    if isinstance(form, forms.Matrix):
        return form.pattern.slots, *form.pattern.coords[::-1]
    if isinstance(form, forms.Pair):
        a, b, c = form.patterns
        check_size(int(numpy.diff(b.pointers)[a.coords[1]].sum()))
        left, right = join(a.coords[1], b.coords[0])
        keys = a.coords[0][left].astype(numpy.int64) * c.shape[1] + b.coords[1][right]
        return a.slots[left], b.slots[right], c.slots[c.keys.searchsorted(keys)]
    if isinstance(form, forms.Listed) and all(x.constant and x.shape[0] == 1 for x in indices):
        rows, columns, count = (numpy.ravel(x.known()) for x in indices)  # type: ignore[arg-type]
        inside = (rows >= 0) & (rows < form.shape[0]) & (columns >= 0) & (columns < form.shape[1])
        used = numpy.flatnonzero(inside[: count[0]])
        return used, columns[used], rows[used]
    return None


@_rule("sparse_product")
def _sparse_product(equation: Any, *operands: Value) -> Results:
    output, shape = equation.params["output"], _shape(equation)
    if (terms := _terms(equation.params["form"], operands[2:])) is None:
        return None
    check_size(len(terms[0]) * shape[0] * max(x.shape[2] for x in operands[:2]))
    targets = numbered(shape)[:, terms[output]]
    return [
        union(
            compose(
                of_pairs(targets, numbered(x.shape)[:, terms[role]], (math.prod(shape), x.size)),
                x.depends,
            )
            for x, role in zip(operands, forms.inputs(output), strict=False)
            if x.depends is not None
        )
    ]
