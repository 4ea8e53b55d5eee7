"""``np.show_config``."""

import platform
from importlib import import_module

import jax

from ._options import get_options
from .containers.sparse.kernels.library import status


def show_config() -> None:
    """Print the versions in use, and whether the native sparse kernels are loaded, or why not."""
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    for name in "jnpdispatch", "jax", "jaxlib", "numpy", "scipy":
        print(name, import_module(name).__version__)
    print(f"devices: {jax.device_count()} {jax.devices()[0].device_kind}")
    turned_off = "" if get_options()["native"] else " (turned off by the option native=False)"
    print(f"native kernels: {status()}{turned_off}")
