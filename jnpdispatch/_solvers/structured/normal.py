"""Normal equations: sums of diagonals and of terms ``A.H @ W @ A``, and a matrix near to them.

Only the form of an expression is known while it is traced, and not that the two ``A`` hold the
same values. So whatever is concluded here may cost time, and the judge has the last word.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jnpdispatch.containers.linear import parts, spectra
from jnpdispatch.containers.linear.convolution import Convolving
from jnpdispatch.containers.linear.differences import Difference, difference
from jnpdispatch.containers.linear.fourier import Fourier
from jnpdispatch.containers.linear.parts import Conjugated, Part
from jnpdispatch.containers.linear.probing import probe
from jnpdispatch.containers.linear.reflection import Reflected
from jnpdispatch.containers.linear.selection import Selection
from jnpdispatch.containers.linear.simplify import simplified, terms

from ..vectors import dot, squares

# A matrix that a transform makes diagonal, or a diagonal itself, as one number or as a vector.
Near = Part | jax.Array


def _adjoint(part: Part) -> Part:
    return simplified(part.transposed(), is_conjugated=True)


def _is_adjoint(left: Part, right: Part) -> bool:
    """The adjoint of a real map is written with no conjugate."""
    if parts.lacks_adjoint(right) or left.shape != right.shape[::-1]:
        return False
    return parts.are_alike(left, right.transposed()) or parts.are_alike(left, _adjoint(right))


def is_normal(part: Part) -> bool:
    """Whether a simplified part has that form."""
    if isinstance(part, parts.Product):
        half, has_middle = divmod(len(part.parts), 2)
        is_paired = all(map(_is_adjoint, part.parts[:half], reversed(part.parts)))
        return is_paired and (not has_middle or is_normal(part.parts[half]))
    if isinstance(part, parts.Sum | parts.Kron | parts.Scaled | parts.RealPart):
        return all(map(is_normal, part.children()))
    return isinstance(part, parts.Identity | parts.Pointwise) and parts.is_square(part)


def _wrapped(part: Part, keeps_mirrors: bool) -> Part:
    """With each convolution and difference wrapping round, unless the cosine transform suits it."""
    inner = [_wrapped(child, keeps_mirrors) for child in part.children()]
    match part:
        case Reflected() | Difference() if keeps_mirrors:
            return part
        case Convolving(wraps=False):
            return part.wrapped(part.inputs)
        case Reflected():
            step = part.valid.wrapped(part.grid)
            return step.transposed() if part.is_transposed else step
        case Difference():
            around = difference(part.grid, part.axis, wraps=True)
            return around.transposed() if part.is_transposed else around
        case parts.Scaled():
            return parts.Scaled(inner[0].shape, inner[0], part.factor)
        case parts.Product() if all(a.shape[1] == b.shape[0] for a, b in itertools.pairwise(inner)):
            return parts.product(*inner)
        case parts.Sum() if len({x.shape for x in inner}) == 1:
            return parts.Sum(inner[0].shape, tuple(inner))
        case parts.Stack(axis=1) if len({x.shape[0] for x in inner}) == 1:
            return parts.in_rows([inner])
    return part


@dataclasses.dataclass(frozen=True)
class _Approximation:
    """Works from the middle of each term outwards. None stands for a matrix that it cannot see."""

    dtype: jnp.dtype
    keeps_mirrors: bool

    def of_sum(self, part: Part) -> Near | None:
        addends = []
        for scale, core in terms(part):
            if (found := self._of_term(core)) is None:
                return None
            addends.append(self._scaled(jnp.abs(scale), found))
        return self._total(addends, part.shape[0])

    def _of_term(self, core: Part) -> Near | None:
        match core:
            case parts.Identity():
                return jnp.ones((), self._real)
            case parts.Pointwise():
                return abs(core.diagonal(self.dtype))
            case parts.RealPart():
                wide = dataclasses.replace(self, dtype=parts.complex_for(self.dtype))
                found = wide.of_sum(core.part)
                return parts.RealPart(core.shape, found) if isinstance(found, Part) else found
            case parts.Product():
                half, has_middle = divmod(len(core.parts), 2)
                middle = (
                    core.parts[half] if has_middle else parts.identity(core.parts[half].shape[0])
                )
                return self._around_all(core.parts[-half:], self.of_sum(middle))
        return None

    def _around_all(self, factors: Sequence[Part], inner: Near | None) -> Near | None:
        for factor in factors:
            inner = None if inner is None else self._around(factor, inner)
        return inner

    def _around(self, factor: Part, inner: Near) -> Near | None:
        """About ``factor.H @ inner @ factor``."""
        match factor:
            case parts.Identity():
                return inner
            case parts.Scaled():
                return self._around(factor.part, self._scaled(squares(factor.factor), inner))
            case parts.Product():
                return self._around_all(factor.parts, inner)
            case parts.Pointwise():
                return self._diagonal(inner, factor.shape[0]) * squares(factor.diagonal(self.dtype))
            case Selection():
                return factor.transposed().times(self._diagonal(inner, factor.shape[0]))
            case Fourier() | Conjugated(part=Fourier()):
                weights = parts.Diagonal(factor.shape, self._diagonal(inner, factor.shape[0]))
                return parts.product(_adjoint(factor), weights, factor)
            case parts.Stack(axis=0):
                return self._around_rows(factor, inner)
        if (step := _wrapped(factor, self.keeps_mirrors)).shape[1] != factor.shape[1]:
            return None
        if not (isinstance(inner, Part) and inner.shape[0] == step.shape[0]):
            inner = self.as_part(self._mean(inner), step.shape[0])
        found = simplified(parts.product(_adjoint(step), inner, step))
        return found if spectra.spectrum_of(found) else None

    def _around_rows(self, stack: parts.Stack, inner: Near) -> Near | None:
        sizes = [rows.shape[0] for rows in stack.parts]
        blocks = lax.split(self._diagonal(inner, stack.shape[0]), sizes)
        found = list(map(self._around, stack.parts, blocks))
        known = [x for x in found if x is not None]
        return self._total(known, stack.shape[1]) if len(known) == len(found) else None

    @property
    def _real(self) -> jnp.dtype:
        return jnp.finfo(self.dtype).dtype

    def _mean(self, near: Near) -> jax.Array:
        """The mean of its eigenvalues."""
        if not isinstance(near, Part):
            return near.mean()
        sample = probe(near.shape[0], self.dtype)
        return (dot(sample, near.times(sample)) / dot(sample, sample)).real

    def _diagonal(self, near: Near, size: int) -> jax.Array:
        return jnp.broadcast_to(self._mean(near) if isinstance(near, Part) else near, size)

    def _scaled(self, factor: jax.Array, near: Near) -> Near:
        factor = factor.astype(self._real)
        return parts.Scaled(near.shape, near, factor) if isinstance(near, Part) else factor * near

    def as_part(self, near: Near, size: int) -> Part:
        """A diagonal gives way to its mean, which any transform leaves as it is."""
        if isinstance(near, Part):
            return near
        return parts.Scaled((size, size), parts.identity(size), near.mean())

    def _total(self, addends: Sequence[Near], size: int) -> Near:
        diagonals = [x for x in addends if not isinstance(x, Part)]
        if len(diagonals) == len(addends):
            return functools.reduce(jnp.add, diagonals)
        return simplified(parts.Sum((size, size), tuple(self.as_part(x, size) for x in addends)))


def nearest(part: Part, dtype: jnp.dtype) -> Iterator[Part]:
    """Positive matrices near to normal equations, which a transform may make diagonal.

    Each mask is replaced by its mean, and the edges wrap round. The first keeps mirrored edges.
    """
    for keeps_mirrors in True, False:
        found = _Approximation(dtype, keeps_mirrors).of_sum(part)
        if isinstance(found, Part):
            yield simplified(found)
