"""Checking a container type against ``jax.numpy`` on its dense values."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy

from jnpdispatch import extend
from jnpdispatch._options import options
from jnpdispatch._samples import CASES, DIVISIONS, INTS, POSITIVE, Case, M, Sample
from jnpdispatch.extend import namespace as np

from ._reference import ReferenceTrial
from ._trials import NoReference, OracleError, Pending, Trial, check_placeholders, run_together

Check = Callable[[], Pending | None]

CHECKS = ("values", "keywords", "operators", "jit", "vmap", "batch", "grad", "placeholders")

_FUNCTIONS_IN_A_PROGRAM = 4  # larger programs take longer to compile than their parts
_ARITHMETIC = "add sub mul matmul truediv floordiv mod lt le gt ge eq ne"
# What each operator is called as a function, where that differs.
_OPERATORS_AS_FUNCTIONS = {
    **{"sub": "subtract", "mul": "multiply", "truediv": "divide", "floordiv": "floor_divide"},
    **{"mod": "remainder", "pow": "power", "neg": "negative", "pos": "positive", "abs": "absolute"},
    **{"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"},
    **{"eq": "equal", "ne": "not_equal", "lshift": "left_shift", "rshift": "right_shift"},
    **{"and_": "bitwise_and", "or_": "bitwise_or", "xor": "bitwise_xor"},
}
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
      untested: those for which nothing was compared, as when the factory gave no sample.

    Examples:
      >>> make = np.sparse.asarray
      >>> report = np.testing.check_container(make, functions=["sin"], checks=["values"])
      >>> report.right, report.wrong
      (['sin'], {})
    """

    right: list[str] = dataclasses.field(default_factory=list)
    refused: dict[str, str] = dataclasses.field(default_factory=dict)
    wrong: dict[str, str] = dataclasses.field(default_factory=dict)
    untested: list[str] = dataclasses.field(default_factory=list)

    def assert_ok(self) -> None:
        """Fail a test unless the type passed.

        Raises:
          AssertionError: if anything was wrong, or if no function that was tried was right.
        """
        right = set(self.right) - ({"placeholders"} if self.refused or self.untested else set())
        if self.wrong or not right:
            raise AssertionError(str(self))

    def __str__(self) -> str:
        counts = ", ".join(f"{len(found)} {name}" for name, found in vars(self).items())
        return "\n".join([counts, *(f"  {name}: {why}" for name, why in self.wrong.items())])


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


class _Job(NamedTuple):
    """One case of a function, and the kinds of check to make of it."""

    func: Callable[..., Any]
    original: Callable[..., Any]
    reference: Callable[..., Any] | None
    case: Case
    kinds: list[str]


def _jobs(checks: Sequence[str], module: object) -> dict[str, list[_Job]]:
    """By the name that a report gives. With no ``module``, JAX's function is the reference."""
    jobs: dict[str, list[_Job]] = {}
    kinds = [check for check in checks if check not in ("operators", "placeholders")]
    for case in CASES:
        if func := _find(np, case.name):
            reference = func.__wrapped__ if module is None else _find(module, case.name)
            job = _Job(func, func.__wrapped__, reference, case, kinds)
            jobs.setdefault(case.name, []).append(job)
    for case in _OPERATORS:
        func, name = getattr(operator, case.name), _OPERATORS_AS_FUNCTIONS.get(case.name, case.name)
        reference = func if module is None else _find(module, name)
        job = _Job(func, func, reference, case, ["operators"] * ("operators" in checks))
        jobs.setdefault(f"operator.{case.name}", []).append(job)
    return jobs


def _module_and_conversion(reference: object, oracle: object) -> tuple[object, Any]:
    if reference is None:
        return None, oracle
    if not (isinstance(reference, tuple) and len(reference) == 2 and callable(reference[1])):
        raise TypeError(
            "check_container: reference= takes a module and a conversion to its arrays, such as "
            f"(numpy.ma, to_masked), not {reference!r}."
        )
    if oracle is not np.to_dense:
        raise TypeError("check_container: reference= has its own conversion, so pass no oracle.")
    return reference


def check_container(
    make: Callable[[Any], Any],
    oracle: Callable[[Any], Any] = np.to_dense,
    *,
    reference: tuple[object, Callable[[Any], Any]] | None = None,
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
        If it raises on a sample, so does this function.
      reference: for a type that is more than its dense form, a module to compare with in place of
        ``jax.numpy``, and a function that converts a container to that module's array, such as
        ``(numpy.ma, to_masked)``. The array may be a NumPy array, a masked one, or a list of
        those. A function that the module lacks is untested, and a call that would densify counts
        as refused. Derivatives are compared with finite differences, and ``"batch"`` is left out.
      checks: any of ``CHECKS``. All of them take a few minutes. ``"vmap"`` implies ``"batch"``,
        which uses a container as ``vmap`` returns it, with a leading axis on each leaf.
      functions: names such as ``"linalg.norm"`` or ``"operator.add"``. By default, all.
      skip: names to leave out, where the type means something else on purpose.
      tolerance: the relative tolerance. The absolute one is a tenth of it.
      seed: for the samples.

    Returns:
      A :class:`Report` of the functions that were right, refused, wrong and untested.

    Raises:
      ValueError: if there is no check or function of a given name.
      TypeError: if ``reference`` is no such pair, or comes with an ``oracle``.

    Examples:
      >>> print(np.testing.check_container(np.sparse.asarray, functions=["sin"]))
      2 right, 0 refused, 0 wrong, 0 untested
    """
    module, oracle = _module_and_conversion(reference, oracle)
    trial_type = Trial if reference is None else ReferenceTrial
    checks, skip = tuple(checks), set(skip)
    checks += ("batch",) * ("vmap" in checks and "batch" not in checks)
    wanted = None if functions is None else set(functions)
    jobs = _jobs(checks, module)
    known = {*CHECKS, *jobs, *(case.name for case in CASES)}
    unknown = [name for name in checks if name not in CHECKS]
    unknown += sorted({*skip, *(wanted or ())} - known)
    if unknown:
        raise ValueError(f"check_container has no check or function called {unknown[0]!r}.")

    def tests_of(name: str) -> Iterator[tuple[str, Check]]:
        for func, original, expected_of, case, kinds in jobs[name]:
            if expected_of is None:
                continue
            for n, inputs in enumerate(_inputs(case, make, seed)):
                trial = trial_type(func, original, expected_of, case, inputs, oracle, tolerance)
                types = ", ".join(
                    type(x).__name__ if extend.is_container(x) else "Dense" for x in inputs
                )
                for kind in kinds:
                    if n == 0 or kind not in ("keywords", "vmap", "batch"):
                        yield (
                            f"{kind} on ({types}) with {sorted(case.kwargs)}",
                            getattr(trial, f"check_{kind}"),
                        )

    names = [
        name
        for name, cases in jobs.items()
        if name not in skip and (wanted is None or name in wanted) and cases[0].kinds
    ]
    report = Report()
    with options(densify="allow" if reference is None else "raise"):
        for start in range(0, len(names), _FUNCTIONS_IN_A_PROGRAM):
            _run(report, {n: list(tests_of(n)) for n in names[start:][:_FUNCTIONS_IN_A_PROGRAM]})
        if "placeholders" in checks:
            samples = itertools.chain.from_iterable(_inputs(case, make, seed) for case in CASES)
            containers = itertools.islice(
                filter(extend.is_container, itertools.chain.from_iterable(samples)), 1
            )
            tests = [("leaves", functools.partial(check_placeholders, x)) for x in containers]
            _run(report, {"placeholders": tests})
    return report


def _attempt(step: Callable[..., Any], *args: Any) -> Any:
    try:
        return step(*args)
    except Exception as error:  # whatever the type under test raises is a finding
        return error


def _outcomes(tests: list[Check]) -> list[Exception | None]:
    outcomes = [_attempt(test) for test in tests]
    pending = {i: found for i, found in enumerate(outcomes) if isinstance(found, Pending)}
    results = run_together(list(pending.values())) if pending else []
    for (i, check), result in zip(pending.items(), results, strict=True):
        outcomes[i] = result if isinstance(result, Exception) else _attempt(check.verify, result)
    return outcomes


def _run(report: Report, tests: Mapping[str, Sequence[tuple[str, Check]]]) -> None:
    outcomes = iter(_outcomes([test for labelled in tests.values() for _, test in labelled]))
    for name, labelled in tests.items():
        _record(report, name, [(label, next(outcomes)) for label, _ in labelled])


def _record(report: Report, name: str, outcomes: list[tuple[str, Exception | None]]) -> None:
    refusal = ""
    for label, error in outcomes:
        if isinstance(error, OracleError):
            cause = error.__cause__ or error
            cause.add_note(f"check_container: the oracle raised this, for {name}, in {label}.")
            raise cause
        if isinstance(error, extend.DispatchError):
            refusal = refusal or f"{label}: {error}"
        elif error is not None and not isinstance(error, NoReference):
            report.wrong[name] = f"{label}: {type(error).__name__}: {error}"
            return
    if refusal:
        report.refused[name] = refusal
    else:
        (report.right if any(error is None for _, error in outcomes) else report.untested).append(
            name
        )
