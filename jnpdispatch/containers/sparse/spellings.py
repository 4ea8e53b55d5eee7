"""The methods of SciPy's sparse arrays that cannot mislead, for both of our types."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy

from jnpdispatch import extend
from jnpdispatch.extend import namespace as np

_OF_A_FORMAT = """asformat check_format col data eliminate_zeros format getH getcol getnnz getrow
    has_canonical_format has_sorted_indices indices indptr row setdiag sort_indices sum_duplicates
    tobsr todia todok tolil"""
# Makes one of SciPy's formats, given its name. ``jnpdispatch/_formats.py`` supplies it.
converters: list[Callable[[object, str], object]] = []


def array_like(x: Any) -> Any:
    """A list or a tuple as an array, which is on the host unless it holds a tracer."""
    if not isinstance(x, list | tuple | range):
        return x
    try:
        return numpy.asarray(x)
    except jax.errors.TracerArrayConversionError:
        return jax.numpy.asarray(x)


def refuse_out(x: object, name: str, out: object) -> None:
    if out is not None:
        raise extend.DispatchError(
            f"{type(x).__name__}.{name}: JAX arrays are immutable, so there is no out=. Use the "
            "result."
        )


def _conversion(name: str) -> Any:
    def convert(self: Any, copy: bool = False) -> Any:
        return converters[0](self, name)

    convert.__name__ = f"to{name}"
    convert.__doc__ = f"""Convert to one of SciPy's formats.

    Args:
      copy: ignored, since the array is immutable.

    Returns:
      A ``{name}_array`` of :mod:`jnpdispatch.scipy.sparse`.
    """
    return convert


class SciPyMethods(extend.Operators):
    __slots__ = ()

    tocsr, tocsc, tocoo = _conversion("csr"), _conversion("csc"), _conversion("coo")

    def toarray(self, order: str | None = None, out: None = None) -> jax.Array:
        """The same as :func:`jnpdispatch.to_dense`."""
        refuse_out(self, "toarray", out)
        dense: jax.Array = np.to_dense(self)
        return dense

    def todense(self, order: str | None = None, out: None = None) -> Any:
        """The same as :func:`jnpdispatch.to_dense`."""
        return self.toarray(order, out)

    def multiply(self, other: Any) -> Any:
        """The elementwise product with ``other``: see :func:`jnpdispatch.multiply`."""
        return np.multiply(self, array_like(other))

    def maximum(self, other: Any) -> Any:
        """The elementwise maximum with ``other``: see :func:`jnpdispatch.maximum`."""
        return np.maximum(self, array_like(other))

    def minimum(self, other: Any) -> Any:
        """The elementwise minimum with ``other``: see :func:`jnpdispatch.minimum`."""
        return np.minimum(self, array_like(other))

    def power(self, n: Any, dtype: Any = None) -> Any:
        """Raise the stored values to a power. Unstored zeros stay zero.

        Args:
          n: a positive scalar.
          dtype: the dtype to convert to first.

        Returns:
          An array with the same pattern.

        Raises:
          ValueError: if ``n`` is not a positive scalar.
        """
        is_known = not isinstance(n, jax.core.Tracer)
        if np.ndim(n) or (is_known and (numpy.iscomplexobj(n) or not n > 0)):
            raise ValueError(
                f"{type(self).__name__}.power takes a positive scalar. Write A ** n to raise "
                "unstored zeros too, or A.map(lambda x: x**n) to leave them."
            )
        x: Any = self if dtype is None else self.astype(dtype)
        return x**n if is_known else x.map(lambda values: values**n)

    def count_nonzero(self, axis: Any = None) -> Any:
        """The same as :func:`jnpdispatch.count_nonzero`. Stored zeros do not count."""
        return np.count_nonzero(self, axis)

    def matvec(self, x: Any) -> Any:
        """Multiply by the matrix, as SciPy's own solvers expect of an operator.

        Args:
          x: a vector, or columns.

        Returns:
          ``A @ x``, which for a NumPy array is a NumPy array too.
        """
        y = np.matmul(self, x)
        return numpy.array(y) if isinstance(x, numpy.ndarray) and _is_known(y) else y

    def rmatvec(self, x: Any) -> Any:
        """Multiply by the conjugate transpose, as SciPy's own solvers expect of an operator.

        Args:
          x: a vector, or columns.

        Returns:
          ``A.conj().T @ x``, which for a NumPy array is a NumPy array too.
        """
        return (self.conj() if self.dtype.kind == "c" else self).mT.matvec(x)

    matmat, rmatmat = matvec, rmatvec

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name in _OF_A_FORMAT.split():
                raise AttributeError(
                    f"A {type(self).__name__} has no storage format, and so no {name!r}. Use "
                    ".values and .coords, or SciPy's spellings on .tocsr(), .tocsc() or .tocoo()."
                )
            return super().__getattr__(name)


def _is_known(x: object) -> bool:
    return not isinstance(x, jax.core.Tracer)
