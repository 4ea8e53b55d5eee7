"""Checking that a function takes each slot by itself, by following that axis through its program.

A variable is known by the place of the slots' axis among its own, or by None if it has none.
"""

import math
from collections.abc import Sequence

from jnpdispatch import _jaxpr
from jnpdispatch._jaxpr import Equation, Program

Axis = int | None
Shape = tuple[int, ...]


class Combines(Exception):
    """The primitive ``args[0]`` lets one slot's value reach another slot."""


def follow(program: Program, axes: Sequence[Axis]) -> list[Axis]:
    return _jaxpr.walk(program, axes, _step, lambda *_: None, keeps_effects=False)


def _common(name: str, *axes: Axis) -> Axis:
    found = set(axes) - {None}
    if len(found) > 1:
        raise Combines(name)
    return next(iter(found), None)


def _loop(body: Program, fixed: list[Axis], carry: list[Axis], rows: list[Axis]) -> list[Axis]:
    while True:
        results = follow(body, fixed + carry + rows)
        if carry == (carry := [_common("loop", *x) for x in zip(carry, results, strict=False)]):
            return carry + results[len(carry) :]


def _scan(loop: _jaxpr.Scan[Axis], results: int) -> list[Axis]:
    if 0 in loop.xs:  # each step is one slot
        if loop.carry or set(loop.fixed + loop.xs) - {0, None}:
            raise Combines("scan")
        return [0] * results
    found = _loop(loop.body, loop.fixed, loop.carry, [x and x - 1 for x in loop.xs])
    count = len(loop.carry)
    return found[:count] + [None if y is None else y + 1 for y in found[count:]]


def _step(equation: Equation, axes: list[Axis]) -> list[Axis]:
    name, count = equation.primitive.name, len(equation.outvars)
    if set(axes) <= {None}:
        return [None] * count
    match inner := _jaxpr.nested(equation, axes):
        case _jaxpr.Called():
            return follow(inner.program, axes)
        case _jaxpr.Cond():
            found = [follow(branch, inner.operands) for branch in inner.branches]
            return [_common(name, *each) for each in zip(*found, strict=True)]
        case _jaxpr.While():
            carry = _loop(inner.body, inner.fixed, inner.carry, [])
            (running,) = follow(inner.test, inner.tested + carry)
            return [_common(name, axis, running) for axis in carry]
        case _jaxpr.Scan():
            return _scan(inner, count)
    if name in ("optimization_barrier", "device_put"):
        return axes
    places = [_moved(equation, i, axis) for i, axis in enumerate(axes) if axis is not None]
    if None in places:
        raise Combines(name)
    return [_common(name, *places)] * count


def _without(axis: int, removed: Sequence[int]) -> Axis:
    return None if axis in removed else axis - sum(other < axis for other in removed)


def _moved(equation: Equation, operand: int, axis: int) -> Axis:
    """Where an operand's axis is in the results, or None if the primitive acts along it."""
    name, params = equation.primitive.name, equation.params
    shapes, result = _jaxpr.shapes_of(equation.invars), _jaxpr.shapes_of(equation.outvars)[0]
    shape = shapes[operand]
    match name:
        case "broadcast_in_dim":
            return int(params["broadcast_dimensions"][axis])
        case "transpose":
            return list(params["permutation"]).index(axis)
        case "reshape":
            return _reshaped(shape, result, axis) if params["dimensions"] is None else None
        case "squeeze":
            return _without(axis, params["dimensions"])
        case "unstack":
            return _without(axis, [params["axis"]])
        case "stack":
            return axis + int(params["axis"] <= axis)
        case "dot_general":
            return _multiplied(params["dimension_numbers"], shapes, operand, axis)
        case "gather":
            return _gathered(equation, len(result), operand, axis)
        case "tile":
            return (
                axis + len(result) - len(shape) if params["reps"][axis - len(shape)] == 1 else None
            )
    if name.startswith("scatter"):
        return _scattered(equation, operand, axis)
    if "axes" in params:  # a reduction
        return _without(axis, params["axes"])
    if name == "reduce":
        return _without(axis, params["dimensions"])
    is_kept = axis < len(result) and result[axis] == shape[axis]
    return axis if is_kept and not _acts_along(equation, axis, len(shape)) else None


def _acts_along(equation: Equation, axis: int, ndim: int) -> bool:
    """For a primitive that leaves its operands' axes where they are."""
    params = equation.params
    if "padding_config" in params:
        return any(params["padding_config"][axis])
    if "window_dimensions" in params:
        return bool(params["window_dimensions"][axis] > 1 or any(params["padding"][axis]))
    if "fft_lengths" in params:
        return axis >= ndim - len(params["fft_lengths"])
    if equation.primitive.name == "conv_general_dilated":
        return bool(axis != params["dimension_numbers"].lhs_spec[0])
    if equation.primitive.name in ("triangular_solve", "cholesky", "custom_linear_solve"):
        return axis >= ndim - 2
    return axis in (params.get("axis"), params.get("dimension"), *params.get("dimensions", ()))


def _reshaped(shape: Shape, result: Shape, axis: int) -> Axis:
    before = math.prod(shape[:axis])
    places = (
        i for i, n in enumerate(result) if (math.prod(result[:i]), n) == (before, shape[axis])
    )
    return next(places, None)


def _multiplied(
    numbers: Sequence[Sequence[Sequence[int]]], shapes: list[Shape], operand: int, axis: int
) -> Axis:
    summed, batch = ([list(axes) for axes in pair] for pair in numbers)
    if axis in batch[operand]:
        return batch[operand].index(axis)
    before = len(shapes[0]) - len(summed[0]) if operand else len(batch[0])
    free = _without(axis, summed[operand] + batch[operand])
    return None if free is None else before + free


def _gathered(equation: Equation, ndim: int, operand: int, axis: int) -> Axis:
    numbers, shapes = equation.params["dimension_numbers"], _jaxpr.shapes_of(equation.invars)
    by_index = [i for i in range(ndim) if i not in numbers.offset_dims]
    if operand:  # a table is read at each slot's value
        return by_index[axis] if axis < len(by_index) else None
    if axis in numbers.operand_batching_dims:
        place = numbers.operand_batching_dims.index(axis)
        return by_index[int(numbers.start_indices_batching_dims[place])]
    kept = _without(axis, (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims))
    is_whole = kept is not None and equation.params["slice_sizes"][axis] == shapes[0][axis]
    return int(numbers.offset_dims[kept]) if is_whole else None


def _scattered(equation: Equation, operand: int, axis: int) -> Axis:
    """Only for an update of whole slices, as ``heads.at[0].set(v)`` makes."""
    numbers, shapes = equation.params["dimension_numbers"], _jaxpr.shapes_of(equation.invars)
    removed = *numbers.inserted_window_dims, *numbers.operand_batching_dims
    windows = [i for i in range(len(shapes[0])) if i not in removed]
    for own, of_update in zip(windows, numbers.update_window_dims, strict=True):
        if shapes[0][own] == shapes[2][of_update] and (operand, axis) in ((0, own), (2, of_update)):
            return int(own)
    return None
