"""Remembering what JAX says of a call's result, for operands of any size.

Tracing takes a millisecond for each new shape. But the functions listed here only ask whether a
length is 0, 1 or equal to another. So they are traced with a prime in place of each other length,
and that one answer serves every size.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

_NAMES = """
sum prod max min argmax argmin mean var std any all count_nonzero trace
nansum nanprod nanmax nanmin nanargmax nanargmin nanmean nanvar nanstd
linalg.norm linalg.matrix_norm transpose tril triu flip
matmul dot vdot inner tensordot vecdot matvec vecmat einsum
"""
SIZE_BLIND = frozenset(_NAMES.split())
_PRIMES = (2, 3, 5, 7, 11, 13, 17, 19)
_SETTINGS = ("jax_enable_x64", "jax_numpy_dtype_promotion", "jax_numpy_rank_promotion")
_MOST_ANSWERS = 1024

_answers: dict[Hashable, jax.ShapeDtypeStruct] = {}


def jax_settings() -> list[object]:
    """The values of the settings that have a say in a result's shape or dtype."""
    return [getattr(jax.config, name) for name in _SETTINGS]


def _dtype(x: Any) -> Any:
    return jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True)


def for_any_size(
    key: Hashable, evaluate: Callable[[list[Any]], Any], arrays: Sequence[Any]
) -> jax.ShapeDtypeStruct | None:
    """What ``jax.eval_shape(evaluate, arrays)`` gives, or None if only that can tell."""
    lengths = dict.fromkeys(n for x in arrays for n in x.shape)
    if len(lengths) > len(_PRIMES) or not all(type(n) is int for n in lengths):
        return None
    names = {0: 0, 1: 1} | dict(zip((n for n in lengths if n > 1), _PRIMES, strict=False))
    forms = [
        (tuple(names[n] for n in x.shape), _dtype(x), getattr(x, "weak_type", False))
        for x in arrays
    ]
    key = key, *forms, *jax_settings()
    answer = _answers.get(key)
    if answer is None:
        renamed = [
            jax.ShapeDtypeStruct(shape, dtype, weak_type=weak) for shape, dtype, weak in forms
        ]
        try:
            answer = jax.eval_shape(evaluate, renamed)
        except (TypeError, ValueError, IndexError):  # the message must have the real shapes
            return None
        if len(_answers) >= _MOST_ANSWERS:
            _answers.clear()
        _answers[key] = answer
    real = {name: n for n, name in names.items()}
    return jax.ShapeDtypeStruct(
        [real[n] for n in answer.shape], answer.dtype, weak_type=answer.weak_type
    )
