"""Whether stored 64-bit values survive in the dtype that JAX gives them."""

import jax
import numpy
from jax.typing import DTypeLike


def fits(values: numpy.ndarray, dtype: DTypeLike | None = None) -> bool:
    """Whether no value overflows ``dtype``, by default JAX's for them. Rounding is allowed."""
    if dtype is None and values.dtype.kind not in "iufc":
        return True
    narrow = jax.dtypes.canonicalize_dtype(values.dtype if dtype is None else dtype)
    if narrow == values.dtype:
        return True
    if narrow.kind in "iu":
        limits = numpy.iinfo(narrow)
        return bool(limits.min <= values.min(initial=0) and values.max(initial=0) <= limits.max)
    with numpy.errstate(over="ignore"):
        rounded = values.astype(narrow)
    parts = (rounded.real, values.real), (rounded.imag, values.imag)
    return all((numpy.isinf(new) == numpy.isinf(old)).all() for new, old in parts)


def check_fits(values: numpy.ndarray, what: str, dtype: DTypeLike | None = None) -> None:
    """Check that JAX can hold values, which it would otherwise narrow silently when x64 is off.

    Args:
      values: a NumPy array, such as one that was read from a file.
      what: how the error's message starts.
      dtype: the dtype that the values were stored in, if they are held in another.

    Raises:
      OverflowError: if a value is too large.

    Examples:
      >>> import numpy
      >>> extend.check_fits(numpy.array([2**40]), "The counts")
      Traceback (most recent call last):
      OverflowError: The counts do not fit in int32. They need jax_enable_x64.
    """
    if not fits(values, dtype):
        stored = numpy.dtype(values.dtype if dtype is None else dtype)
        narrow = jax.dtypes.canonicalize_dtype(stored)
        remedy = "They need jax_enable_x64." if narrow != stored else "Save them as floats."
        raise OverflowError(f"{what} do not fit in {narrow}. {remedy}")
