"""Every product function as one ``einsum``, so that a type writes one contraction."""

import collections
import string
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._dispatch.call import Call
from .._namespace.mirrored import np
from .arguments import accumulator

_LETTERS = string.ascii_letters

PRODUCTS = (
    "matmul",
    "dot",
    "vdot",
    "inner",
    "outer",
    "linalg.outer",
    "tensordot",
    "vecdot",
    "matvec",
    "vecmat",
    "einsum",
)


class Einsum(NamedTuple):
    """A product, with a letter for every axis and nothing left to broadcast.

    Attributes:
      operands: the factors, conjugated where the function asks for it.
      inputs: each factor's letters. One may repeat, for a diagonal.
      output: the result's letters.
      sizes: the length of each letter's axis.
      result: the shape and dtype that ``jax.numpy`` gives.
      precision: the call's ``precision``.

    Examples:
      >>> @extend.container(materialize=lambda x: np.ones(x.shape))
      ... class Ones(extend.Operators):
      ...     shape, dtype = (3,), np.dtype("float32")
      >>> rule = extend.rule(Ones, *extend.PRODUCTS)(extend.as_einsum)
      >>> product = np.matmul(np.ones((2, 3)), Ones())
      >>> product.sizes, product.result.shape
      ({'i': 2, 'j': 3}, (2,))
    """

    operands: tuple[Any, ...]
    inputs: tuple[str, ...]
    output: str
    sizes: dict[str, int]
    result: jax.ShapeDtypeStruct
    precision: Any

    @property
    def accumulator(self) -> Any:
        """The dtype in which to multiply and add. Booleans are counted."""
        return jnp.int32 if self.result.dtype == bool else accumulator(self.result.dtype)


def as_einsum(call: Call) -> Einsum | None:
    """Read any product as an ``einsum``, so that one rule serves all of ``PRODUCTS``.

    Args:
      call: the call that a rule has got.

    Returns:
      An :class:`Einsum`, or None if it is no such product or has other keywords.

    Examples:
      >>> @extend.container(materialize=lambda x: np.ones(x.shape))
      ... class Ones(extend.Operators):
      ...     shape, dtype = (3,), np.dtype("float32")
      >>> @extend.rule(Ones, *extend.PRODUCTS)
      ... def subscripts(call):
      ...     product = extend.as_einsum(call)
      ...     return product.inputs, product.output
      >>> np.outer(Ones(), Ones())
      (('a', 'b'), 'ab')
    """
    known = ("axes", "axis", "precision", "preferred_element_type", "optimize")
    if call.name not in PRODUCTS or not call.uses_only(*known):
        return None
    result = call.abstract()
    operands, subscripts = _einsum_arguments(call) if call.name == "einsum" else _binary(call)
    shapes = [np.shape(x) for x in operands]
    spare = (letter for letter in _LETTERS[::-1] if letter not in subscripts)
    inputs, output = _spell_out(subscripts, shapes, spare)
    sizes: dict[str, int] = {}
    for letters, shape in zip(inputs, shapes, strict=True):
        sizes |= {k: n for k, n in zip(letters, shape, strict=True) if sizes.get(k, 1) == 1}
    for i, (letters, shape) in enumerate(zip(inputs, shapes, strict=True)):
        # An axis that broadcasts gets a letter of its own, and is summed away.
        renamed = [k if sizes[k] == n else next(spare) for k, n in zip(letters, shape, strict=True)]
        sizes |= dict(zip(renamed, shape, strict=True))
        inputs[i] = "".join(renamed)
    return Einsum(tuple(operands), tuple(inputs), output, sizes, result, call.options.precision)


def _einsum_arguments(call: Call) -> tuple[list[Any], str]:
    args = call.args
    if isinstance(args[0], str):
        return list(args[1:]), args[0].replace(" ", "")

    def spell(axes: Any) -> str:
        return "".join("..." if k is ... else sorted(_LETTERS)[k] for k in axes)

    output = f"->{spell(args[-1])}" if len(args) % 2 else ""
    return list(args[: len(args) // 2 * 2 : 2]), ",".join(map(spell, args[1::2])) + output


def _binary(call: Call) -> tuple[list[Any], str]:
    (a, b), name = call.operands, call.name
    if name in ("vdot", "vecdot", "vecmat") and np.iscomplexobj(a):
        a = np.conj(a)
    if name.endswith("outer") or (name == "vdot" and np.shape(a) != np.shape(b)):
        a, b = (x if np.ndim(x) == 1 else np.ravel(x) for x in (a, b))
    if name == "vecdot":
        a, b = (np.moveaxis(x, call.options.one_axis(np.ndim(x)), -1) for x in (a, b))
    m, n = np.ndim(a), np.ndim(b)
    if name == "matmul":
        row, column = "i" * (m > 1), "k" * (n > 1)
        return [a, b], f"...{row}j,...j{column}->...{row}{column}"
    fixed = {"vecdot": "...j,...j->...", "matvec": "...ij,...j->...i", "vecmat": "...j,...jk->...k"}
    if name in fixed:
        return [a, b], fixed[name]
    left, right = _LETTERS[:m], list(_LETTERS[m : m + n])
    for i, j in zip(*_paired_axes(call, m, n), strict=True):
        right[j] = left[i]
    output = [k for k in left if k not in right] + [k for k in right if k not in left]
    return [a, b], f"{left},{''.join(right)}->{''.join(output)}"


def _paired_axes(call: Call, m: int, n: int) -> tuple[Any, Any]:
    if call.name == "vdot":
        return range(m), range(n)
    if call.name == "tensordot":
        axes = call.options.axes
        if isinstance(axes, int):
            return range(m - axes, m), range(axes)
        left, right = ([side] if isinstance(side, int) else side for side in axes)
        return left, right
    if call.name.endswith("outer") or not (m and n):
        return (), ()
    return [-1], [-2 if call.name == "dot" and n > 1 else -1]


def _spell_out(
    subscripts: str, shapes: list[tuple[int, ...]], spare: Iterator[str]
) -> tuple[list[str], str]:
    """Replace ellipses by letters, and make an implicit output explicit."""
    given, arrow, output = subscripts.partition("->")
    terms = given.split(",")
    if not arrow:
        counts = collections.Counter(k for k in given if k not in ",.")
        output = "..." + "".join(sorted(k for k, count in counts.items() if count == 1))
    hidden = [len(s) - len(t.replace("...", "")) for t, s in zip(terms, shapes, strict=True)]
    batch = "".join(next(spare) for _ in range(max(hidden)))
    inputs = [t.replace("...", batch[len(batch) - n :]) for t, n in zip(terms, hidden, strict=True)]
    return inputs, output.replace("...", batch)
