"""A function as a program that is compared by content, and the arrays that it closed over.

A Python function is compared by identity, so in a pytree's static data each new closure would
compile again.
"""

import hashlib
from collections.abc import Callable, Hashable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy
from jax.extend.core import ClosedJaxpr, Literal, Var, jaxpr_as_fun

from .. import _varying
from .._callback import meaning_of
from .programs import Equation, Program, evaluate, is_function, is_program, opened, walk, within
from .unpacking import PLAIN_CALLS, Called, nested

_CUSTOM_RULES = frozenset({"custom_jvp_call", "custom_vjp_call"})


class Closure:
    """A traced function of one array. ``closure(constants, x)`` runs it."""

    def __init__(self, program: ClosedJaxpr) -> None:
        self.program = program
        *self.constants, self.operand = map(_described, program.in_avals)
        (self.result,) = map(_described, program.out_avals)
        self.equations = list(within(*program.eqns))
        self.primitives = frozenset(x.primitive.name for x in self.equations)
        self._key = self._content()
        self._hash = hash(self._key)

    def _content(self) -> Hashable:
        """A custom derivative is a Python function, so the program that it traces stands for it."""
        if not self.primitives & _CUSTOM_RULES:
            return _key(self.program)
        is_forward = "custom_vjp_call" not in self.primitives

        def derivative(constants: list[jax.Array], x: jax.Array) -> object:
            moving = {i: c for i, c in enumerate(constants) if jnp.issubdtype(c.dtype, jnp.inexact)}

            def f(moving: dict[int, jax.Array], x: jax.Array) -> jax.Array:
                return self([moving.get(i, c) for i, c in enumerate(constants)], x)

            if is_forward:
                return jax.jvp(f, (moving, x), (moving, x))
            y, pull = jax.vjp(f, moving, x)
            return pull(y)

        try:
            rules = jax.make_jaxpr(derivative)(self.constants, self.operand)
        except (ValueError, NotImplementedError):  # no derivative, so it equals only itself
            return object()
        return _key((self.program, rules))

    def __call__(self, constants: Sequence[jax.Array], x: jax.Array) -> jax.Array:
        kinds = map(_varying.axes_of, self.program.in_avals)
        operands = map(_varying.cast, (*constants, x), kinds)
        result: jax.Array = jaxpr_as_fun(self.program)(*operands)[0]
        return result

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Closure) and self._key == other._key


def _described(aval: object) -> jax.ShapeDtypeStruct:
    assert isinstance(aval, jax.core.ShapedArray)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype)


def _is_numeric(x: jax.Array) -> bool:
    return not jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _key(x: object) -> Hashable:
    """Of a program, or of one of its parameters. What has no content to compare is itself."""
    if isinstance(x, tuple | list):
        return tuple(map(_key, x))
    if is_program(x):
        return _key_of_program(x)  # type: ignore[arg-type]
    if isinstance(x, jax.core.Tracer):
        return id(x)
    if hasattr(x, "__array__") and not isinstance(x, type) and _is_numeric(x):  # type: ignore[arg-type]
        values = numpy.asarray(x)
        return values.shape, values.dtype, hashlib.sha256(values.tobytes()).digest()
    return x if isinstance(x, Hashable) else id(x)


def _source(rule: object) -> str | None:
    """Where it is written, which tells apart rules that agree up to the first derivative."""
    return getattr(getattr(rule, "debug_info", None), "func_src_info", None)


def _key_of_program(program: Program) -> Hashable:
    jaxpr, numbers = opened(program), dict[Var, int]()

    def name(x: Var | Literal) -> Hashable:
        return x.aval, _key(x.val) if isinstance(x, Literal) else numbers.setdefault(
            x, len(numbers)
        )

    parts = [_key(getattr(program, "consts", ())), *map(name, (*jaxpr.constvars, *jaxpr.invars))]
    for equation in jaxpr.eqns:
        parameters = equation.params
        if equation.primitive.name in _CUSTOM_RULES:
            parameters = {key: _source(x) if is_function(x) else x for key, x in parameters.items()}
        elif equation.primitive.name == "pure_callback":
            parameters = parameters | {"callback": meaning_of(parameters["callback"])}
        parts += equation.primitive, _key(sorted(parameters.items()))
        parts += map(name, (*equation.invars, *equation.outvars))
    return *parts, *map(name, jaxpr.outvars)


def _called(equation: Equation) -> Program | None:
    found = nested(equation, equation.invars) if equation.primitive.name in PLAIN_CALLS else None
    return found.program if isinstance(found, Called) else None


def _closed_over(program: Program) -> Iterator[jax.Array]:
    """A jitted function keeps the concrete arrays that it closes over in its own program."""
    yield from getattr(program, "consts", ())
    for inner in filter(None, map(_called, opened(program).eqns)):
        yield from _closed_over(inner)


def _is_structure(x: jax.Array) -> bool:
    """Concrete indices and masks stay in the program, since ``grad`` refuses integer leaves."""
    is_exact = _is_numeric(x) and not jnp.issubdtype(x.dtype, jnp.inexact)
    return is_exact and not isinstance(x, jax.core.Tracer)


def _run(program: Program, operands: list[jax.Array], new: dict[int, jax.Array]) -> list[jax.Array]:
    def step(equation: Equation, operands: list[jax.Array]) -> list[jax.Array]:
        inner = _called(equation)
        if inner is not None and any(id(x) in new for x in _closed_over(inner)):
            return _run(inner, operands, new)
        return evaluate(equation, *operands)

    return walk(program, operands, step, lambda value, _: new.get(id(value), value))


def close(
    *functions: tuple[Callable[[jax.Array], jax.Array], jax.ShapeDtypeStruct],
) -> tuple[list[Closure], list[jax.Array]]:
    """Trace each function for an operand like that beside it. They share their constants."""
    functions = tuple((f, _varying.example(like)) for f, like in functions)
    programs = [jax.make_jaxpr(f)(like) for f, like in functions]
    found = {id(x): x for p in programs for x in _closed_over(p) if not _is_structure(x)}

    def closure(program: Program, like: jax.ShapeDtypeStruct) -> Closure:
        def explicit(constants: list[jax.Array], x: jax.Array) -> list[jax.Array]:
            return _run(program, [x], dict(zip(found, constants, strict=True)))

        return Closure(jax.make_jaxpr(explicit)([*found.values()], like))

    closures = [closure(p, like) for p, (_, like) in zip(programs, functions, strict=True)]
    with jax.core.eval_context():
        return closures, [x if isinstance(x, jax.Array) else jnp.array(x) for x in found.values()]
