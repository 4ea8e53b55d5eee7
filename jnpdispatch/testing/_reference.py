"""The checks of a type that is more than its dense form, against another library's arrays."""

import functools
import warnings
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy
from numpy.typing import NDArray

from jnpdispatch import extend
from jnpdispatch._samples import Sample

from ._assertions import on_host
from ._trials import NoReference, OracleError, Pending, Trial, expect, is_float

_STEP = 2.0**-7  # of a finite difference, relative to each value
_SLOPE_TOLERANCE = 0.05
_MOST_BEND = 0.02  # beyond this share of a difference, it spans a kink or a jump
_ROUNDING = 1e-5  # of a difference of values near one, in float32


class ReferenceTrial(Trial):
    """A trial whose ``oracle`` gives the other library's array, and ``reference`` its function.

    That library cannot be traced, and need not have JAX's dtypes. So derivatives are compared with
    finite differences, and dtypes by their kinds.
    """

    def dense(self, tree: Any) -> Any:
        def convert(x: Any) -> Any:
            if isinstance(x, self.types):
                return self.oracle(x)
            return on_host(x) if extend.is_container(x) or isinstance(x, jax.Array) else x

        return jax.tree.map(convert, tree, is_leaf=extend.is_container)

    def dense_inputs(self, inputs: Iterable[Any]) -> list[Any]:
        try:
            return list(map(self.dense, inputs))
        except Exception as error:
            raise OracleError from error

    def run_dense(self, inputs: Iterable[Any]) -> Any:
        with warnings.catch_warnings(action="ignore"):  # about our samples, and not the type
            return super().run_dense(inputs)

    @functools.cached_property
    def plain_inputs(self) -> list[Any]:
        rng, arguments = numpy.random.default_rng(0), (self.case.args, self.case.kwargs)
        samples = [x for x in jax.tree.leaves(arguments) if isinstance(x, Sample)]
        return [jax.device_put(sample.draw(rng)) for sample in samples]

    def compare_leaf(self, got: Any, want: Any) -> None:
        got, want = numpy.ma.asarray(got), numpy.ma.asarray(want)
        if got.shape != want.shape:
            raise AssertionError(f"the shape {got.shape}, not {want.shape}")
        masks = numpy.ma.getmaskarray(got), numpy.ma.getmaskarray(want)
        if (masks[0] != masks[1]).any():
            raise AssertionError(f"the mask {masks[0].ravel()[:8]}, not {masks[1].ravel()[:8]}")
        kinds = {x.dtype.kind.replace("u", "i") for x in (got, want)}
        if want.count() and len(kinds) > 1:  # NumPy's one masked scalar is a float
            raise AssertionError(f"{got.dtype}, not {want.dtype}")
        self.compare_values(got.compressed(), want.compressed())

    def check_batch(self) -> None:
        raise NoReference  # only a dense form says what an axis more in each leaf means

    def _numbers(self, converted: Any) -> NDArray:
        """Every floating-point element of a result, with zero for a masked one."""
        arrays = map(numpy.ma.asarray, jax.tree.leaves(converted))
        floats = [x.filled(0).ravel() for x in arrays if x.dtype.kind in "fc"]
        return numpy.concatenate([numpy.zeros(0), *floats])

    def _gradient_in_jax(self) -> Any:
        def run(floats: list[jax.Array]) -> list[jax.Array]:
            return _floats(self.run_original(_with_floats(self.plain_inputs, floats)))

        outputs, pullback = jax.vjp(run, _floats(self.plain_inputs))
        return pullback(outputs)

    def check_grad(self) -> Pending:
        floats = _floats(self.inputs)
        if not floats or not self._numbers(self.expected_if_traced).size:
            raise NoReference
        expect(lambda: jax.eval_shape(self._gradient_in_jax))
        # In proportion to the values, so that signs and zeros stay.
        direction = [on_host(x) * numpy.cos(numpy.arange(x.size)).reshape(x.shape) for x in floats]
        direction = [jnp.asarray(d, x.dtype) for d, x in zip(direction, floats, strict=True)]

        def run(floats: list[jax.Array]) -> tuple[list[jax.Array], Any]:
            result = self.run(_with_floats(self.inputs, floats))
            return _floats(result), result

        def derivatives(floats: list[jax.Array]) -> Any:
            outputs, pullback, result = jax.vjp(run, floats, has_aux=True)
            slopes = jax.jvp(run, (floats,), (direction,), has_aux=True)[1]
            return result, slopes, pullback(list(map(jnp.ones_like, outputs)))

        def verify(found: Any) -> None:
            result, slopes, gradients = found
            self._compare_slopes(direction, result, slopes)
            if _are_finite(slopes) and not _are_finite(gradients):
                raise AssertionError("the gradient is not finite, though every slope is")

        return Pending(derivatives, floats, verify)

    def _compare_slopes(self, direction: list[jax.Array], result: Any, slopes: Any) -> None:
        def of_reference(step: float) -> NDArray:
            moved = _moved(self.inputs, direction, step)
            return self._numbers(expect(lambda: self.run_dense(moved)))

        def of_ours(step: float) -> NDArray:
            return self._numbers(self.dense(_moved(result, slopes, step)))

        before, middle, after = map(of_reference, (-_STEP, 0, _STEP))
        wanted, found = after - before, of_ours(_STEP) - of_ours(-_STEP)
        noise = _ROUNDING * (1 + abs(middle))
        is_smooth = abs(after - 2 * middle + before) <= _MOST_BEND * abs(wanted) + noise
        is_right = abs(found - wanted) <= _SLOPE_TOLERANCE * abs(wanted) + 4 * noise
        if (wrong := is_smooth & ~is_right).any():
            raise AssertionError(
                f"the slopes {found[wrong][:8] / 2 / _STEP}, not {wanted[wrong][:8] / 2 / _STEP}"
            )


def _floats(tree: Any) -> list[jax.Array]:
    return list(filter(is_float, jax.tree.leaves(tree)))


def _with_floats(tree: Any, floats: Iterable[Any]) -> Any:
    rest = iter(floats)
    return jax.tree.map(lambda leaf: next(rest) if is_float(leaf) else leaf, tree)


def _moved(tree: Any, direction: Iterable[jax.Array], step: float) -> Any:
    pairs = zip(_floats(tree), direction, strict=True)
    return _with_floats(tree, (jax.device_put(on_host(x) + step * on_host(d)) for x, d in pairs))


def _are_finite(tree: Any) -> bool:
    return all(numpy.isfinite(on_host(leaf)).all() for leaf in jax.tree.leaves(tree))
