"""Reading a checkpoint of leaves that holds an inverse of version 0.5.

Such a checkpoint fits only a target with that version's leaves. Files and pickles need none of
this, since they name their own parts.
"""

import dataclasses
from typing import TypeVar

import jax
import jax.numpy as jnp

from jnpdispatch.containers.linear import parts, spectra
from jnpdispatch.containers.linear.conversion import flat
from jnpdispatch.containers.linear.map import LinearMap, compiled
from jnpdispatch.containers.linear.parts import STATIC, Part, Product

from . import routes
from .checked import Checked, Direct, Iterated
from .direct.solver import Factorised
from .structured import thin_symbols, transforms
from .structured.separable import Diagonalised

Tree = TypeVar("Tree")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _Checked:
    """``Checked``, with the leaves that it had."""

    matrix: Part
    guess: Part
    gain: jax.Array
    shape: tuple[int, int] = dataclasses.field(metadata=STATIC)
    dtype: jnp.dtype = dataclasses.field(metadata=STATIC)


def _before_imaging(inverse: Direct | Checked, dtype: jnp.dtype) -> Part:
    """What stood in place of a stencil's factors or of a thin symbol: a whole symbol, or a loop."""
    if found := spectra.symbol_of(inverse.matrix, dtype):
        return transforms.inverse(*found, is_guess=False)
    return Iterated(inverse.shape, _as_stored([inverse.matrix], dtype)[0], "gmres")


def _as_stored(tree: Tree, dtype: jnp.dtype | None) -> Tree:
    def has_changed(x: object) -> bool:
        return x is not tree and isinstance(
            x, LinearMap | Checked | Direct | Diagonalised | Product
        )

    def replace(x: object) -> object:
        if isinstance(x, LinearMap):
            return _as_stored(x, x.dtype)
        if isinstance(x, Diagonalised):
            return parts.product(*x.factors())
        if isinstance(x, Product):
            return parts.product(*_as_stored(list(x.parts), dtype))
        if not isinstance(x, Checked | Direct):
            return x
        assert dtype is not None
        if isinstance(x, Direct) or isinstance(x.guess, Factorised | thin_symbols.ThinFilter):
            return _before_imaging(x, dtype)
        matrix, guess = _as_stored([x.matrix, x.guess], dtype)
        if isinstance(matrix, Product):  # the inverses of factors had no check
            return guess
        real = jnp.finfo(jax.tree.leaves(guess)[0].dtype).dtype
        return _Checked(matrix, guess, jnp.zeros((), real), x.shape, dtype)

    return jax.tree.map(replace, tree, is_leaf=has_changed)  # type: ignore[no-any-return]


def as_stored(tree: Tree) -> Tree:
    """A target with the keys and the shapes that its inverses had in version 0.5."""
    return _as_stored([tree], None)[0]


def as_today(tree: Tree) -> Tree:
    """What was restored into ``as_stored``, with each checked inverse made anew from its matrix."""

    def replace(x: object) -> object:
        if not isinstance(x, _Checked):
            return x
        return compiled(routes.inverse, flat(as_today(x.matrix), x.dtype))._part

    return jax.tree.map(replace, tree, is_leaf=lambda x: isinstance(x, _Checked))  # type: ignore[no-any-return]
