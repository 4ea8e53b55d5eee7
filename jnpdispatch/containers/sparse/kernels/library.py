"""Loading the library that ``hatch_build.py`` compiles from ``csrc``, on first use."""

import ctypes
import functools
import hashlib
import json
import re
import threading
from pathlib import Path
from typing import Any

import jax
import jaxlib.version
import numpy

FORM_TARGET, DIRECT_TARGET = "jnpdispatch_product", "jnpdispatch_direct"

_STATELESS = ("shard", "listed", "ordering", "owners", "product_pattern", "check")  # as run_*
_HERE = Path(__file__).parent
_REMEDY = "Reinstall jnpdispatch where there is a C++17 compiler."
_lock = threading.Lock()


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def _problem() -> str | None:
    """Why the library must not be loaded."""
    try:
        record: dict[str, str] = json.loads((_HERE / "build.json").read_text())
    except FileNotFoundError:
        return "this copy was never built"
    if "problem" in record:
        return record["problem"]
    texts = [path.read_bytes() for path in sorted((_HERE / "csrc").glob("*.[ch]*"))]
    if record["sources"] != hashlib.sha256(b"".join(texts)).hexdigest():
        return "their sources have changed since they were built"
    # Registering handlers from newer headers would take the whole CPU backend down.
    if _numbers(record["jaxlib"]) > _numbers(jaxlib.version.__version__):
        return f"they were built for jaxlib {record['jaxlib']} or later"
    return None


@functools.cache
def _load() -> ctypes.CDLL | str:
    if problem := _problem():
        return problem
    try:
        library = ctypes.CDLL(str(_HERE / "libkernels.so"))
    except OSError as error:
        return str(error)
    library.instruction_set.restype = ctypes.c_char_p
    try:
        _register(library)
    except RuntimeError as error:  # there is no CPU backend, or it has left this interface behind
        return f"JAX refused them ({error})"
    return library


def _register(library: ctypes.CDLL) -> None:
    # Before the backend starts, JAX would queue these, and then fail on their order.
    jax.devices("cpu")
    for name in "state_type_id", "state_type_info":
        getattr(library, name).restype = ctypes.c_void_p
    capsule = jax.ffi.pycapsule
    jax.ffi.register_ffi_type(
        "jnpdispatch_form",
        {
            "type_id": capsule(library.state_type_id()),
            "type_info": capsule(library.state_type_info()),
        },
    )
    for target, run in (FORM_TARGET, library.run_form), (DIRECT_TARGET, library.run_direct):
        stages = {"instantiate": capsule(library.load_form), "execute": capsule(run)}
        jax.ffi.register_ffi_target(target, stages)
    for name in _STATELESS:
        jax.ffi.register_ffi_target(f"jnpdispatch_{name}", capsule(getattr(library, f"run_{name}")))


def call(name: str, ctx: Any, *operands: Any, **attributes: Any) -> Any:
    """Lower to one of the handlers that keep no state. Numbers go as ``int64``."""
    given = {k: x if isinstance(x, str) else numpy.int64(x) for k, x in attributes.items()}
    return jax.ffi.ffi_lowering(f"jnpdispatch_{name}")(ctx, *operands, **given)


def library() -> ctypes.CDLL | None:
    with _lock:
        loaded = _load()
    return None if isinstance(loaded, str) else loaded


def status() -> str:
    loaded = library()
    if loaded is None:
        return f"not loaded: {_load()}. {_REMEDY}"
    return f"loaded ({loaded.instruction_set().decode()})"
