"""Checking a container type against ``jax.numpy`` on its dense values."""

import dataclasses
import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy

from jnpdispatch import extend
from jnpdispatch._options import options
from jnpdispatch.extend import namespace as np

from ._assertions import on_host
from ._cases import CASES, DIVISIONS, INTS, POSITIVE, Case, M, Sample

CHECKS = ("values", "keywords", "operators", "jit", "vmap", "grad", "placeholders")

_ARITHMETIC = "add sub mul matmul truediv floordiv mod lt le gt ge eq ne"
_OPERATORS = [
    *(Case(name, (M, M), {}) for name in _ARITHMETIC.split()),
    *(Case(name, (INTS, INTS), {}) for name in ("and_", "or_", "xor", "lshift", "rshift")),
    Case("pow", (POSITIVE, POSITIVE), {}),
    *(Case(name, (0.5, M), {}) for name in ("add", "sub", "mul", "truediv", "lt", "pow")),
    *(Case(name, (M,), {}) for name in ("neg", "pos", "abs")),
]


@dataclasses.dataclass
class Report:
    """What :func:`check_container` found. Each function is in one of these.

    Attributes:
      right: the functions that passed every check.
      refused: those that raised ``DispatchError`` and were never wrong, with a message.
      wrong: those that gave a wrong shape, dtype or value, or crashed, with the first such case.
      untested: those for which the factory gave no sample.
    """

    right: list[str] = dataclasses.field(default_factory=list)
    refused: dict[str, str] = dataclasses.field(default_factory=dict)
    wrong: dict[str, str] = dataclasses.field(default_factory=dict)
    untested: list[str] = dataclasses.field(default_factory=list)

    def assert_ok(self) -> None:
        """Raise ``AssertionError`` if anything was wrong, or if nothing at all was right."""
        if self.wrong or not self.right:
            raise AssertionError(str(self))

    def __str__(self) -> str:
        counts = ", ".join(f"{len(found)} {name}" for name, found in vars(self).items())
        return "\n".join([counts, *(f"  {name}: {why}" for name, why in self.wrong.items())])


class _NoReference(Exception):
    """JAX itself cannot do this on dense arrays, so there is nothing to compare with."""


def _is_float(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.inexact)


class _Trial:
    """One case, with some of its samples made into containers."""

    def __init__(
        self,
        func: Any,
        reference: Any,
        case: Case,
        inputs: list[Any],
        oracle: Any,
        tolerance: float,
    ) -> None:
        self.func, self.reference, self.case = func, reference, case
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
        args, kwargs = self.arguments(jax.tree.map(jnp.asarray, self.dense(list(inputs))))
        return self.reference(*args, **kwargs)

    def dense(self, tree: Any) -> Any:
        def convert(x: Any) -> Any:
            if isinstance(x, self.types):
                return self.oracle(x)
            return np.to_dense(x) if extend.is_container(x) else x

        return jax.tree.map(convert, tree, is_leaf=extend.is_container)

    def expect(self, compute: Callable[[], Any]) -> Any:
        try:
            return compute()
        except Exception as error:
            raise _NoReference from error

    def compare(self, actual: Any, expected: Any) -> None:
        found, wanted = jax.tree.leaves(self.dense(actual)), jax.tree.leaves(expected)
        if len(found) != len(wanted):
            raise AssertionError(f"{len(found)} results, not {len(wanted)}")
        for got, want in zip(found, wanted, strict=True):
            if not isinstance(want, jax.Array):
                if got != want:
                    raise AssertionError(f"{got!r}, not {want!r}")
                continue
            got = jnp.asarray(got)
            if (got.shape, got.dtype) != (want.shape, want.dtype):
                raise AssertionError(
                    f"{got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
                )
            tolerance = self.tolerance if _is_float(want) else 0
            if not numpy.allclose(
                on_host(got), on_host(want), tolerance, tolerance / 10, equal_nan=True
            ):
                raise AssertionError(f"{on_host(got).ravel()[:8]}, not {on_host(want).ravel()[:8]}")

    def check_values(self) -> None:
        expected = self.expect(lambda: self.run_dense(self.inputs))
        self.compare(self.run(self.inputs), expected)

    def check_operators(self) -> None:
        self.check_values()
        first, *rest = self.inputs
        if rest and not extend.is_container(first):  # NumPy on the left defers in its own way
            self.compare(self.run([numpy.asarray(first), *rest]), self.run_dense(self.inputs))

    def check_keywords(self) -> None:
        args, kwargs = self.arguments(self.inputs)
        parameters = list(inspect.signature(self.reference).parameters.values())[: len(args)]
        if all(p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters):
            expected = self.expect(lambda: self.run_dense(self.inputs))
            named = {p.name: arg for p, arg in zip(parameters, args, strict=True)} | kwargs
            self.compare(self.func(**dict(reversed(named.items()))), expected)

    def _traceable_result(self) -> Any:
        expected = self.expect(lambda: self.run_dense(self.inputs))
        self.expect(
            lambda: jax.eval_shape(lambda *xs: self.run_dense(xs), *self.dense(self.inputs))
        )
        if not all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(expected)):
            raise _NoReference
        return expected

    def check_jit(self) -> None:
        expected = self._traceable_result()
        self.compare(jax.jit(lambda xs: self.run(xs))(self.inputs), expected)

    def check_vmap(self) -> None:
        first = self._traceable_result()
        others = jax.tree.map(lambda x: x * 0.75 if _is_float(x) else x, self.inputs)
        batch = jax.tree.map(lambda a, b: jnp.stack([a, b]), self.inputs, others)
        self.expect(
            lambda: jax.eval_shape(
                jax.vmap(self.run_dense),
                jax.tree.map(lambda x: jnp.stack([x, x]), self.dense(self.inputs)),
            )
        )
        results = jax.jit(jax.vmap(self.run))(batch)
        for i, expected in enumerate([first, self.run_dense(others)]):
            self.compare(jax.tree.map(operator.itemgetter(i), results), expected)

    def check_grad(self) -> None:
        leaves, structure = jax.tree.flatten(self.inputs)
        if not any(map(_is_float, leaves)) or not any(
            map(_is_float, jax.tree.leaves(self._traceable_result()))
        ):
            return

        def loss(run: Any, floats: list[Any]) -> Any:
            rest = iter(floats)
            inputs = jax.tree.unflatten(
                structure, [next(rest) if _is_float(x) else x for x in leaves]
            )
            outputs = filter(_is_float, jax.tree.leaves(self.dense(run(inputs))))
            return sum(
                jnp.real(y.ravel() @ jnp.cos(jnp.arange(y.size, dtype="float32")).astype(y.dtype))
                for y in outputs
            )

        def gradient(run: Any) -> Any:
            return jax.jit(jax.grad(functools.partial(loss, run)))(list(filter(_is_float, leaves)))

        expected = self.expect(lambda: gradient(self.run_dense))
        if all(numpy.isfinite(on_host(g)).all() for g in expected):
            self.compare(gradient(self.run), expected)


def _check_placeholders(x: Any) -> None:
    leaves, structure = jax.tree.flatten(x)
    if any(leaf is x for leaf in leaves):
        raise AssertionError("it is not a pytree")
    for placeholder in (object(), 0, jax.ShapeDtypeStruct((), "float32"), None):
        rebuilt = jax.tree.unflatten(structure, [placeholder] * len(leaves))
        repr(rebuilt)
        if any(leaf is not placeholder for leaf in jax.tree.leaves(rebuilt)):
            raise AssertionError(f"unflattening converted the leaf {placeholder!r}")
    jax.jit(lambda y: y).lower(jax.eval_shape(lambda y: y, x))


def _inputs(case: Case, make: Callable[[Any], Any], seed: int) -> Iterator[list[Any]]:
    """The case's samples as containers: all of them, then the first alone, then the last alone."""
    rng = numpy.random.default_rng([seed, *case.name.encode()])
    samples = [x for x in jax.tree.leaves((case.args, case.kwargs)) if isinstance(x, Sample)]
    values = [sample.draw(rng) for sample in samples]
    made = [make(x.copy()) for x in values]
    possible = tuple(i for i, x in enumerate(made) if x is not None)
    divides = case.name in DIVISIONS or case.name in ("truediv", "floordiv", "mod")
    for chosen in dict.fromkeys([() if divides else possible, possible[:1], possible[-1:]]):
        if chosen:
            yield [made[i] if i in chosen else jnp.asarray(x) for i, x in enumerate(values)]


def _find(root: Any, name: str) -> Any:
    return functools.reduce(lambda found, part: getattr(found, part, None), name.split("."), root)


def check_container(
    make: Callable[[Any], Any],
    oracle: Callable[[Any], Any] = np.to_dense,
    *,
    checks: Iterable[str] = CHECKS,
    functions: Iterable[str] | None = None,
    skip: Iterable[str] = (),
    tolerance: float = 1e-4,
    seed: int = 0,
) -> Report:
    """Run a container type through every function, and compare with ``jax.numpy``.

    In a test, write ``check_container(make, oracle).assert_ok()``. Densifying is allowed.

    Args:
      make: takes a random NumPy array, and returns a container of that shape and dtype, or None
        if the type cannot have them. It need not keep all the values.
      oracle: returns the dense array that a container stands for. The ``"grad"`` check traces it.
      checks: any of ``CHECKS``. All of them take a few minutes.
      functions: names such as ``"linalg.norm"`` or ``"operator.add"``. By default, all.
      skip: names to leave out, where the type means something else on purpose.
      tolerance: the relative tolerance. The absolute one is a tenth of it.
      seed: for the samples.
    """
    checks, skip = tuple(checks), set(skip)
    wanted = None if functions is None else set(functions)
    jobs: dict[str, list[tuple[Any, Any, Case, list[str]]]] = {}
    for case in CASES:
        if func := _find(np, case.name):
            kinds = [check for check in checks if check not in ("operators", "placeholders")]
            jobs.setdefault(case.name, []).append((func, func.__wrapped__, case, kinds))
    for case in _OPERATORS:
        func, kinds = getattr(operator, case.name), ["operators"] * ("operators" in checks)
        jobs.setdefault(f"operator.{case.name}", []).append((func, func, case, kinds))
    known = {*CHECKS, *jobs, *(case.name for case in CASES)}
    if unknown := [name for name in checks if name not in CHECKS] + sorted(
        {*skip, *(wanted or ())} - known
    ):
        raise ValueError(f"check_container has no check or function called {unknown[0]!r}.")

    def tests_of(name: str) -> Iterator[tuple[str, Callable[[], None]]]:
        for func, reference, case, kinds in jobs[name]:
            for n, inputs in enumerate(_inputs(case, make, seed)):
                trial = _Trial(func, reference, case, inputs, oracle, tolerance)
                types = ", ".join(
                    type(x).__name__ if extend.is_container(x) else "Dense" for x in inputs
                )
                for kind in kinds:
                    if n == 0 or kind not in ("keywords", "vmap"):
                        yield (
                            f"{kind} on ({types}) with {sorted(case.kwargs)}",
                            getattr(trial, f"check_{kind}"),
                        )

    report = Report()
    with options(densify="allow"):
        for name, cases in jobs.items():
            if name not in skip and (wanted is None or name in wanted) and cases[0][3]:
                _record(report, name, tests_of(name))
        if "placeholders" in checks:
            samples = itertools.chain.from_iterable(_inputs(case, make, seed) for case in CASES)
            containers = itertools.islice(
                filter(extend.is_container, itertools.chain.from_iterable(samples)), 1
            )
            _record(
                report,
                "placeholders",
                [("leaves", functools.partial(_check_placeholders, x)) for x in containers],
            )
    return report


def _record(report: Report, name: str, tests: Iterable[tuple[str, Callable[[], None]]]) -> None:
    passed, refusal = False, ""
    for label, test in tests:
        try:
            test()
            passed = True
        except _NoReference:
            continue
        except extend.DispatchError as error:
            refusal = refusal or f"{label}: {error}"
        except Exception as error:
            report.wrong[name] = f"{label}: {type(error).__name__}: {error}"
            return
    if refusal:
        report.refused[name] = refusal
    else:
        (report.right if passed else report.untested).append(name)
