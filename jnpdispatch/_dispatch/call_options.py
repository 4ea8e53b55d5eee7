"""A call's arguments as attributes, so that a type checker sees their names and types."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, cast

from jax import lax
from jax.typing import ArrayLike, DTypeLike
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple


class Options:
    """``call.options``: each argument as given, else the function's default, else None.

    The names that the built-in rules read are declared, so a checker finds a misspelt one and
    reading it raises. ``call.get(name)`` reads any other. ``Any`` marks an operand, which may be
    a container.

    Examples:
      >>> @extend.container(materialize=lambda x: np.ones(x.shape))
      ... class Ones(extend.Operators):
      ...     shape, dtype = (3,), np.dtype("float32")
      >>> @extend.rule(Ones, np.sum)
      ... def describe(call):
      ...     return call.options.keepdims, call.options.all_axes(ndim=1)
      >>> np.sum(Ones(), -1)
      (False, (0,))
    """

    __module__ = "jnpdispatch.extend"
    __slots__ = ("_get",)

    # Axes and shapes
    axis: int | Sequence[int] | None
    axes: Sequence[int] | Any  # or None; tensordot has forms of its own
    axis1: int
    axis2: int
    offset: int
    k: int
    n: int
    keepdims: bool
    ndmin: int
    order: Literal["C", "F", "A", "K"]
    shape: Sequence[int] | Any  # or None, or nested
    size: int | None

    # How to compute and where to put the result
    dtype: DTypeLike | None
    preferred_element_type: DTypeLike | None
    precision: lax.PrecisionLike
    device: Any
    copy: bool | None
    inplace: bool | None
    mode: str | None

    # Rearranging
    shift: ArrayLike | Sequence[int]
    repeats: ArrayLike
    pad_width: Any
    constant_values: Any
    indices: Any
    obj: Any
    arrays: Any
    prepend: Any
    append: Any

    # Reductions
    initial: ArrayLike | None
    ddof: float | None
    correction: float | None
    ord: float | str | None
    returned: bool
    where: Any
    mean: Any
    weights: Any

    # Linear algebra
    lower: bool
    upper: bool
    unit_diagonal: bool
    symmetrize_input: bool
    trans: int | str

    # extend.getitem and extend.update_at
    array: Any
    index: Any
    method: str
    values: Any
    fill_value: Any

    # Files and random numbers
    file: Any
    key: ArrayLike

    def __init__(self, get: Callable[[str], Any]) -> None:
        self._get = get

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name not in Options.__annotations__:
                raise AttributeError(f"call.options has no {name!r}. Use call.get({name!r}).")
            return self._get(name)

    def one_axis(self, ndim: int) -> int:
        """Read ``axis`` as one axis.

        Args:
          ndim: how many axes the array has.

        Returns:
          A number from 0 to ``ndim - 1``.
        """
        return normalize_axis_index(cast(int, self.axis), ndim)

    def all_axes(self, ndim: int) -> tuple[int, ...]:
        """Read ``axis`` as any number of axes. None stands for all of them.

        Args:
          ndim: how many axes the array has.

        Returns:
          A tuple of numbers from 0 to ``ndim - 1``.
        """
        return tuple(range(ndim)) if self.axis is None else normalize_axis_tuple(self.axis, ndim)
