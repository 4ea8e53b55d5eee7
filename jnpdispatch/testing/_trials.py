"""The checks of one case, on one choice of containers.

A check that needs a compiled program does not run it. It returns a ``Pending``, and those of a few
functions then share one program: compiling even a tiny one takes longer than most checks.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy
from numpy.typing import NDArray

from jnpdispatch import extend
from jnpdispatch._samples import Case, Sample
from jnpdispatch.extend import namespace as np

from ._assertions import on_host


class NoReference(Exception):
    """JAX itself cannot do this on dense arrays, so there is nothing to compare with."""


class OracleError(Exception):
    """The caller's oracle failed on a sample. The cause is what it raised."""


class Pending(NamedTuple):
    """``verify(jax.jit(compute)(inputs))``, still to be run."""

    compute: Callable[[Any], Any]
    inputs: Any
    verify: Callable[[Any], None]


def run_together(checks: Sequence[Pending]) -> list[Any]:
    """Each check's result, or the exception that it raised."""
    errors: dict[int, Exception] = {}

    def program(inputs: list[Any]) -> dict[int, Any]:
        results = {}
        for i, check in enumerate(checks):
            try:
                results[i] = check.compute(inputs[i])
            except Exception as error:  # whatever the type under test raises is a finding
                errors[i] = error
        return results

    try:
        results = jax.block_until_ready(jax.jit(program)([check.inputs for check in checks]))
    except Exception as error:  # from compiling or running, so run them apart to see whose it is
        return [error] if len(checks) == 1 else [run_together([check])[0] for check in checks]
    return [errors[i] if i in errors else results[i] for i in range(len(checks))]


def is_float(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def _on_leaves(f: Callable[..., Any], *trees: Any) -> Any:
    """``jax.tree.map`` of a NumPy function, which compiles nothing."""
    return jax.tree.map(lambda *xs: jax.device_put(f(*map(numpy.asarray, xs))), *trees)


def expect(compute: Callable[[], Any]) -> Any:
    try:
        return compute()
    except OracleError:
        raise
    except Exception as error:  # JAX refuses what it cannot do in many ways
        raise NoReference from error


class Trial:
    """One case, with some of its samples made into containers.

    Args:
      func: the function under test.
      original: JAX's function, which says what can be traced and what its parameters are called.
      reference: the function that gives the expected result, on what ``oracle`` gives.
      case: its arguments.
      inputs: an array or a container for each of the case's samples.
      oracle: converts a container.
      tolerance: the relative tolerance.
    """

    def __init__(
        self,
        func: Callable[..., Any],
        original: Callable[..., Any],
        reference: Callable[..., Any],
        case: Case,
        inputs: list[Any],
        oracle: Callable[[Any], Any],
        tolerance: float,
    ) -> None:
        self.func, self.original, self.reference, self.case = func, original, reference, case
        self.inputs, self.oracle, self.tolerance = inputs, oracle, tolerance
        self.types = tuple({type(x) for x in inputs if extend.is_container(x)})

    def arguments(self, inputs: Iterable[Any]) -> Any:
        rest = iter(inputs)
        return jax.tree.map(
            lambda x: next(rest) if isinstance(x, Sample) else x, (self.case.args, self.case.kwargs)
        )

    def run(self, inputs: Iterable[Any]) -> Any:
        args, kwargs = self.arguments(inputs)
        return self.func(*args, **kwargs)

    def run_dense(self, inputs: Iterable[Any]) -> Any:
        args, kwargs = self.arguments(self.dense_inputs(inputs))
        return self.reference(*args, **kwargs)

    def dense(self, tree: Any) -> Any:
        def convert(x: Any) -> Any:
            if isinstance(x, self.types):
                return self.oracle(x)
            return np.to_dense(x) if extend.is_container(x) else x

        return jax.tree.map(convert, tree, is_leaf=extend.is_container)

    def dense_inputs(self, inputs: Iterable[Any]) -> list[jax.Array]:
        try:
            return [jnp.asarray(x) for x in self.dense(list(inputs))]
        except Exception as error:
            raise OracleError from error

    @functools.cached_property
    def expected(self) -> Any:
        return expect(lambda: self.run_dense(self.inputs))

    @functools.cached_property
    def plain_inputs(self) -> list[Any]:
        """Arrays on which to ask what JAX itself can do."""
        return self.dense_inputs(self.inputs)

    def run_original(self, arrays: Iterable[Any]) -> Any:
        args, kwargs = self.arguments(arrays)
        result = self.original(*args, **kwargs)
        if not all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(result)):
            raise NoReference  # a transform would change it
        return result

    @functools.cached_property
    def expected_if_traced(self) -> Any:
        expect(lambda: jax.eval_shape(self.run_original, self.plain_inputs))
        return self.expected

    def compare(self, actual: Any, expected: Any) -> None:
        found, wanted = jax.tree.leaves(self.dense(actual)), jax.tree.leaves(expected)
        if len(found) != len(wanted):
            raise AssertionError(f"{len(found)} results, not {len(wanted)}")
        for got, want in zip(found, wanted, strict=True):
            self.compare_leaf(got, want)

    def compare_leaf(self, got: Any, want: Any) -> None:
        if not isinstance(want, jax.Array):
            if got != want:
                raise AssertionError(f"{got!r}, not {want!r}")
            return
        got = jnp.asarray(got)
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            raise AssertionError(
                f"{got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
            )
        self.compare_values(on_host(got), on_host(want))

    def compare_values(self, got: NDArray, want: NDArray) -> None:
        if want.dtype.kind in "fc":
            agree = numpy.allclose(got, want, self.tolerance, self.tolerance / 10, equal_nan=True)
        else:
            agree = numpy.array_equal(got, want)
        if not agree:
            raise AssertionError(f"{got.ravel()[:8]}, not {want.ravel()[:8]}")

    def check_values(self) -> None:
        expected = self.expected
        self.compare(self.run(self.inputs), expected)

    def check_operators(self) -> None:
        self.check_values()
        first, *rest = self.inputs
        if rest and not extend.is_container(first):  # NumPy on the left defers in its own way
            self.compare(self.run([numpy.asarray(first), *rest]), self.expected)

    def check_keywords(self) -> None:
        args, kwargs = self.arguments(self.inputs)
        parameters = list(inspect.signature(self.original).parameters.values())[: len(args)]
        if any(p.kind is not p.POSITIONAL_OR_KEYWORD for p in parameters):
            raise NoReference
        expected = self.expected
        named = {p.name: arg for p, arg in zip(parameters, args, strict=True)} | kwargs
        self.compare(self.func(**dict(reversed(named.items()))), expected)

    def check_jit(self) -> Pending:
        verify = functools.partial(self.compare, expected=self.expected_if_traced)
        return Pending(self.run, self.inputs, verify)

    @functools.cached_property
    def others(self) -> list[Any]:
        """Inputs of the same structure, with other values."""
        return jax.tree.map(  # type: ignore[no-any-return]
            lambda x: _on_leaves(lambda v: (v * 0.75).astype(v.dtype), x) if is_float(x) else x,
            self.inputs,
        )

    def check_batch(self) -> None:
        """What ``vmap`` returns has an axis more in each leaf. It must be that batch, or raise."""
        if any(isinstance(n, tuple) for x in self.inputs for n in np.shape(x)):
            raise NoReference  # its dense form is flat
        batch, stacked = list(self.inputs), self.dense_inputs(self.inputs)
        for i, other in enumerate(self.dense_inputs(self.others)):
            if extend.is_container(batch[i]):
                batch[i] = _on_leaves(lambda *xs: numpy.stack(xs), batch[i], self.others[i])
                stacked[i] = _on_leaves(lambda *xs: numpy.stack(xs), stacked[i], other)
        expected = expect(lambda: self.run_dense(stacked))
        self.compare(expect(lambda: self.dense(self.run(batch))), expected)

    def check_vmap(self) -> Pending:
        first, others = self.expected_if_traced, self.others
        pairs = [jax.ShapeDtypeStruct((2, *x.shape), x.dtype) for x in self.plain_inputs]
        expect(lambda: jax.eval_shape(jax.vmap(self.run_original), pairs))

        def verify(results: Any) -> None:
            for i, expected in enumerate([first, self.run_dense(others)]):
                self.compare(_on_leaves(lambda x, i=i: x[i], results), expected)

        batch = _on_leaves(lambda a, b: numpy.stack([a, b]), self.inputs, others)
        return Pending(jax.vmap(self.run), batch, verify)

    def check_grad(self) -> Pending:
        leaves, structure = jax.tree.flatten(self.inputs)
        floats = list(filter(is_float, leaves))
        if not floats or not any(map(is_float, jax.tree.leaves(self.expected_if_traced))):
            raise NoReference

        def loss(floats: list[jax.Array], run: Callable[[Any], Any]) -> Any:
            rest = iter(floats)
            inputs = jax.tree.unflatten(
                structure, [next(rest) if is_float(x) else x for x in leaves]
            )
            outputs = filter(is_float, jax.tree.leaves(self.dense(run(inputs))))
            return sum(
                jnp.real(y.ravel() @ numpy.cos(numpy.arange(y.size)).astype(y.dtype))
                for y in outputs
            )

        def gradients(floats: list[jax.Array]) -> Any:
            expected = expect(lambda: jax.grad(loss)(floats, self.run_dense))
            return jax.grad(loss)(floats, self.run), expected

        def verify(results: Any) -> None:
            if not all(numpy.isfinite(on_host(gradient)).all() for gradient in results[1]):
                raise NoReference
            self.compare(*results)

        return Pending(gradients, floats, verify)


def check_placeholders(x: object) -> None:
    leaves, structure = jax.tree.flatten(x)
    if any(leaf is x for leaf in leaves):
        raise AssertionError("it is not a pytree")
    for placeholder in (object(), 0, jax.ShapeDtypeStruct((), "float32"), None):
        rebuilt = jax.tree.unflatten(structure, [placeholder] * len(leaves))
        repr(rebuilt)
        if any(leaf is not placeholder for leaf in jax.tree.leaves(rebuilt)):
            raise AssertionError(f"unflattening converted the leaf {placeholder!r}")
    jax.jit(lambda y: y).lower(jax.eval_shape(lambda y: y, x))
