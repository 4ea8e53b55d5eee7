"""Calling NumPy code from a program."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy
from jax import lax


def _to_words(x: Any) -> jax.Array:
    """Each element's bits, along a new last axis.

    A callback may run on a thread where x64 is off, and JAX would then narrow wider elements.
    """
    x = jnp.asarray(x)
    if x.dtype.itemsize < 8:
        return x[..., None]  # type: ignore[no-any-return]
    parts = jnp.stack([x.real, x.imag], -1) if jnp.iscomplexobj(x) else x
    return lax.bitcast_convert_type(parts, jnp.uint32).reshape(*x.shape, x.dtype.itemsize // 4)


def _from_words(words: jax.Array, like: Any) -> jax.Array:
    if like.dtype.itemsize < 8:
        return words[..., 0]
    if not jnp.issubdtype(like.dtype, jnp.complexfloating):
        return lax.bitcast_convert_type(words, like.dtype)
    real = jnp.finfo(like.dtype).dtype
    grouped = words.reshape(*words.shape[:-1], 2, 2) if real.itemsize == 8 else words
    parts = lax.bitcast_convert_type(grouped, real)
    return lax.complex(parts[..., 0], parts[..., 1])


def meaning_of(callback: object) -> Hashable:
    """For the parameter of a ``pure_callback``: what it computes, if stated, and else itself.

    JAX wraps the function, and has no public way to ask for it. Nor may two of them be equal in
    its eyes, since it would merge them, and with them the factors that each keeps.
    """
    return getattr(getattr(callback, "callback_func", None), "meaning", callback)


def call_host(
    f: Callable[..., Any],
    like: Any,
    *arrays: Any,
    vmap: str = "sequential",
    meaning: Hashable = None,
) -> Any:
    """``f(*arrays)`` on read-only NumPy arrays. Its results are cast to the dtypes in ``like``.

    Functions with an equal ``meaning`` give equal results, so maps that call them share a program.
    """
    given, structure = jax.tree.flatten(arrays)
    dtypes, wanted = [jnp.result_type(x) for x in given], jax.tree.leaves(like)
    outline: Any = jax.tree.structure(like)
    stored = [jax.eval_shape(_to_words, x) for x in wanted]
    wanted = [x.dtype for x in wanted]  # a program must not keep tracers

    def on_host(*words: Any) -> list[Any]:
        read = [
            numpy.ascontiguousarray(w).view(d)[..., 0] for w, d in zip(words, dtypes, strict=True)
        ]
        results = outline.flatten_up_to(f(*jax.tree.unflatten(structure, read)))
        return [
            numpy.asarray(x, dtype)[..., None].view(form.dtype)
            for x, dtype, form in zip(results, wanted, stored, strict=True)
        ]

    if meaning is not None:
        on_host.meaning = meaning, structure, outline, *dtypes, *wanted  # type: ignore[attr-defined]
    words = jax.pure_callback(on_host, stored, *map(_to_words, given), vmap_method=vmap)
    return jax.tree.unflatten(outline, map(_from_words, words, jax.tree.leaves(like)))
