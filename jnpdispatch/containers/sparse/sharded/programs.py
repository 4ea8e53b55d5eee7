"""What the devices compute, by ``shard_map``. Vectors come as columns, in their whole shapes."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import ParamSpec

import jax
import jax.numpy as jnp
import numpy
from jax import lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from ...linear.map import compiled
from ..kernels import forms
from ..kernels.primitives import contract
from ..kernels.products import summed_in
from .plan import Indices, Plan

Arguments = ParamSpec("Arguments")


def _program(method: Callable[Arguments, jax.Array]) -> Callable[Arguments, jax.Array]:
    """``jax.jit`` would keep each plan alive, and with it indices as large as the matrix."""
    return functools.wraps(method)(lambda *operands: compiled(method, *operands))  # type: ignore[return-value]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Split:
    """A plan with its indices as operands. Inside ``shard_map``, they are one device's."""

    plan: Plan = dataclasses.field(metadata={"static": True})
    indices: Indices

    @property
    def _mesh(self) -> Mesh | AbstractMesh:
        """A solver may have made the axes automatic."""
        current = jax.sharding.get_abstract_mesh()
        return current if current.shape == self.plan.mesh.shape else self.plan.mesh

    def _placed(self, x: jax.Array, spec: jax.P) -> jax.Array:
        is_explicit = self.plan.axis in self._mesh.explicit_axes
        return jax.reshard(x, NamedSharding(self._mesh, spec)) if is_explicit else x  # type: ignore[no-any-return]

    def _on_devices(
        self, f: Callable[..., jax.Array], *split: jax.Array, whole: jax.Array | None = None
    ) -> jax.Array:
        """``f`` takes the device's own ``Split``, its runs of the arrays, and any whole one."""
        by_rows, extra = jax.P(self.plan.axis), () if whole is None else (whole,)
        specs = (by_rows,) * (1 + len(split)) + (jax.P(),) * len(extra)
        operands = [self._placed(x, spec) for x, spec in zip(split + extra, specs[1:], strict=True)]
        run = jax.shard_map(f, mesh=self._mesh, in_specs=specs, out_specs=by_rows)
        return run(self, *operands)  # type: ignore[no-any-return]

    def _in_equal_runs(self, x: jax.Array) -> jax.Array:
        spare = -len(x) % len(self.plan.counts)
        return jnp.pad(self._placed(x, jax.P()), [(0, spare), (0, 0)]) if spare else x

    def _cut(self, y: jax.Array, length: int) -> jax.Array:
        return y if len(y) == length else self._placed(y, jax.P())[:length]

    # On one device

    def _with_halo(self, x: jax.Array) -> jax.Array:
        """Its run of the operand, followed by what it reads from the other devices."""
        rounds, axis = self.plan.rounds, self.plan.axis
        if rounds is None:
            return lax.all_gather(x, axis, tiled=True)  # type: ignore[no-any-return]
        if not rounds:
            return x
        sent = lax.split(x.take(self.indices.sends[0], 0, mode="clip"), [n for n, _ in rounds])
        received = [
            lax.ppermute(y, axis, pairs) for y, (_, pairs) in zip(sent, rounds, strict=True)
        ]
        return jnp.concatenate([x, *received])

    def _halo_returned(self, y: jax.Array) -> jax.Array:
        """The transpose of ``_with_halo``, which adds each element to its owner's."""
        rounds, axis = self.plan.rounds, self.plan.axis
        if rounds is None:
            return lax.psum_scatter(y, axis, tiled=True)  # type: ignore[no-any-return]
        if not rounds:
            return y
        own, *sent = lax.split(y, [self.plan.runs[1], *(n for n, _ in rounds)])
        received = [
            lax.ppermute(piece, axis, [pair[::-1] for pair in pairs])
            for piece, (_, pairs) in zip(sent, rounds, strict=True)
        ]
        return own.at[self.indices.sends[0]].add(jnp.concatenate(received), mode="drop")

    def _contracted(self, output: int, values: jax.Array, x: jax.Array) -> jax.Array:
        plan, (height, run) = self.plan, self.plan.runs
        width = (
            run * len(plan.counts) if plan.rounds is None else run + sum(n for n, _ in plan.rounds)
        )
        form = forms.Shard((math.prod(plan.stored[1:]), width, height))
        rows, columns = self.indices.rows, self.indices.columns
        return contract(form, output, values.reshape(1, -1, 1), x[None], rows, columns)[0]  # type: ignore[no-any-return]

    def _is_on_diagonal(self) -> jax.Array:
        gathers = self.plan.rounds is None
        first = lax.axis_index(self.plan.axis) * self.plan.runs[1] if gathers else 0
        return self.indices.columns == self.indices.rows[:, None] + first

    def _of_rows(self, x: jax.Array) -> jax.Array:
        return x[:, 0].take(self.indices.rows[:, None], mode="clip")

    def _places(self) -> jax.Array:
        """Each stored value's place in the whole row-major order. Padding's is past the end."""
        counts, is_entry = self.plan.counts, self.indices.columns >= 0
        first = jnp.asarray(numpy.cumsum([0, *counts]))[lax.axis_index(self.plan.axis)]
        in_chunks = is_entry.sum(1, keepdims=True)
        places = first + in_chunks.cumsum(2) - in_chunks + jnp.arange(self.plan.stored[1])[:, None]
        return jnp.where(is_entry, places, self.plan.nnz)

    # On all

    @_program
    def by_rows(self, x: jax.Array) -> jax.Array:
        """A vector, split as the rows are if they split evenly."""
        return x if len(x) % len(self.plan.counts) else self._on_devices(lambda _, x: x, x)

    @_program
    def times(self, values: jax.Array, x: jax.Array) -> jax.Array:
        return self._product(values, x, transposed=False)

    @_program
    def transposed_times(self, values: jax.Array, x: jax.Array) -> jax.Array:
        return self._product(values, x, transposed=True)

    def _product(self, values: jax.Array, x: jax.Array, transposed: bool) -> jax.Array:
        dtype = jnp.result_type(values, x)

        def product(own: Split, values: jax.Array, x: jax.Array) -> jax.Array:
            if transposed:
                return own._halo_returned(own._contracted(forms.X, values, x))
            return own._contracted(forms.Y, values, own._with_halo(x))

        values, x = values.astype(summed_in(dtype)), x.astype(summed_in(dtype))
        y = self._on_devices(product, values, self._in_equal_runs(x))
        return self._cut(y, self.plan.shape[transposed]).astype(dtype)

    @_program
    def at_rows(self, x: jax.Array) -> jax.Array:
        return self._spread(x, axis=0)

    @_program
    def at_columns(self, x: jax.Array) -> jax.Array:
        return self._spread(x, axis=1)

    def _spread(self, x: jax.Array, axis: int) -> jax.Array:
        """For each stored value, the element of ``x`` at its row or its column. Padding has 1."""

        def read(own: Split, x: jax.Array) -> jax.Array:
            columns = own.indices.columns
            found = own._with_halo(x)[:, 0].take(columns, mode="clip") if axis else own._of_rows(x)
            return jnp.where(columns >= 0, found, jnp.ones((), x.dtype))

        return self._on_devices(read, self._in_equal_runs(x[:, None]))

    @_program
    def of_diagonal(self, x: jax.Array) -> jax.Array:
        """The stored values of ``diag(x)``, for a plan that has the diagonal."""

        def place(own: Split, x: jax.Array) -> jax.Array:
            return jnp.where(own._is_on_diagonal(), own._of_rows(x), jnp.zeros((), x.dtype))

        return self._on_devices(place, self._in_equal_runs(x[:, None]))

    @_program
    def diagonal(self, values: jax.Array) -> jax.Array:
        """That of a square matrix."""

        def read(own: Split, values: jax.Array) -> jax.Array:
            by_chunk = jnp.where(own._is_on_diagonal(), values, 0).sum((0, 1))
            return jax.ops.segment_sum(by_chunk, own.indices.rows[0], own.plan.runs[0])

        return self._cut(self._on_devices(read, values), self.plan.shape[0]).astype(values.dtype)

    @_program
    def listed(self, values: jax.Array) -> jax.Array:
        """The stored values in row-major order, whole on each device."""

        def put(own: Split, values: jax.Array) -> jax.Array:
            zeros = jnp.zeros_like(values, shape=(1, own.plan.nnz))
            return zeros.at[0, own._places()].set(values, mode="drop")

        return self._on_devices(put, values).sum(0).astype(values.dtype)

    @_program
    def in_chunks(self, listed: jax.Array) -> jax.Array:
        """The inverse of ``listed``."""

        def take(own: Split, listed: jax.Array) -> jax.Array:
            return jnp.pad(listed, (0, 1)).take(own._places(), mode="clip")

        return self._on_devices(take, whole=listed)
