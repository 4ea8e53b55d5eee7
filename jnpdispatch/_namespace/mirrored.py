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
    """``array[index]``, and ``array.at[index].get(**options)``, as a function that dispatches."""
    return array.at[index].get(**options) if options else array[index]


@own_function("update_at")
def update_at(array: Any, index: Any, method: str, values: Any, **options: Any) -> Any:
    """``array.at[index].<method>(values, **options)``, as a function that dispatches."""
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
    """
    import jax.scipy.linalg

    return jax.scipy.linalg.solve_triangular(a, b, trans, lower, unit_diagonal)


vars(np.linalg)["solve_triangular"] = solve_triangular
vars(np.linalg)["__all__"].append("solve_triangular")
