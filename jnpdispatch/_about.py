"""``np.show_config``."""

import platform
from importlib import import_module

import jax
import jax.extend.backend

from ._options import get_options
from .containers.sparse.kernels import library, native


def _kernels(backend: str) -> str:
    chosen = get_options()["kernels"]
    if backend == "cpu" and native.is_wanted() and library.library():
        return "native, in C++"
    is_for_gpu = (backend if chosen == "auto" else chosen) == "gpu"
    reason = "" if chosen == "auto" else f", by the option kernels={chosen!r}"
    return f"plain JAX, spelt for a {'GPU' if is_for_gpu else 'CPU'}{reason}"


def show_config() -> None:
    """Print the versions in use, and which sparse kernels each kind of device gets.

    Examples:
      >>> np.show_config()
      Python ...
      native kernels: ...
    """
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    for name in "jnpdispatch", "jax", "jaxlib", "numpy", "scipy":
        print(name, import_module(name).__version__)
    for backend in jax.extend.backend.backends():
        first, *others = jax.devices(backend)
        print(
            f"devices: {1 + len(others)} {first.device_kind}, kernels: {_kernels(first.platform)}"
        )
    turned_off = "" if native.is_wanted() else " (turned off by an option)"
    print(f"native kernels: {library.status()}{turned_off}")
