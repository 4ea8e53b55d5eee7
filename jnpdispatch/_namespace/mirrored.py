"""The mirror of ``jax.numpy``, and the few functions that it lacks but containers need."""

from typing import TYPE_CHECKING, Any

import jax.numpy as jnp

from .._dispatch.densify import to_dense
from .functions import PACKAGE, own_function
from .modules import undocumented_mirror

if TYPE_CHECKING:
    import jnpdispatch as np  # whose stubs describe the mirror
else:
    np = undocumented_mirror(jnp, PACKAGE)
    np.linalg = undocumented_mirror(jnp.linalg, f"{PACKAGE}.linalg")
    np.fft = undocumented_mirror(jnp.fft, f"{PACKAGE}.fft")
    np.to_dense = to_dense

__all__ = ["getitem", "np", "update_at"]


@own_function("getitem")
def getitem(array: Any, index: Any, **options: Any) -> Any:
    """Index an array, as a function that dispatches. A rule for this serves ``x[index]``.

    Args:
      array: an array or a container.
      index: whatever may stand between square brackets.
      options: those of ``array.at[index].get``, such as ``mode``.

    Returns:
      ``array[index]``.

    Examples:
      >>> extend.getitem(np.sparse.eye(3), slice(1, None))
      SparseArray(float32[2,3], nnz=2)
    """
    return array.at[index].get(**options) if options else array[index]


@own_function("update_at")
def update_at(array: Any, index: Any, method: str, values: Any, **options: Any) -> Any:
    """Update an array, as a function that dispatches. A rule for this serves ``x.at[index]``.

    Args:
      array: an array or a container.
      index: whatever may stand between square brackets.
      method: ``"set"``, ``"add"`` or another method of ``array.at[index]``.
      values: that method's argument.
      options: its keywords, such as ``mode``.

    Returns:
      The updated copy.

    Examples:
      >>> print(extend.update_at(np.zeros(3), 1, "add", 5))
      [0. 5. 0.]
    """
    return getattr(jnp.asarray(array).at[index], method)(values, **options)


for _function in (getitem, update_at):
    _function.__module__ = f"{PACKAGE}.extend"
    _function._dispatcher.label = f"extend.{_function.__name__}"


@own_function("linalg.solve_triangular")
def solve_triangular(
    a: Any, b: Any, trans: int | str = 0, lower: bool = False, unit_diagonal: bool = False
) -> Any:
    """Solve ``a @ x = b`` for a triangular ``a``, as ``jax.scipy.linalg.solve_triangular`` does.

    Args:
      a: the matrix. Only its upper triangle is read, or its lower one if ``lower``.
      b: a vector, or a matrix of right-hand sides.
      trans: 1 or ``"T"`` to solve with ``a.T``, 2 or ``"C"`` with its conjugate.
      lower: whether ``a`` is lower triangular.
      unit_diagonal: whether to take the diagonal as ones.

    Returns:
      ``x``, which has the shape of ``b``.

    Examples:
      >>> A = np.sparse.asarray([[2.0, 1.0], [0.0, 2.0]])
      >>> print(np.linalg.solve_triangular(A, np.array([4.0, 4.0])))
      [1. 2.]
    """
    import jax.scipy.linalg

    return jax.scipy.linalg.solve_triangular(a, b, trans, lower, unit_diagonal)


vars(np.linalg)["solve_triangular"] = solve_triangular
vars(np.linalg)["__all__"].append("solve_triangular")
