"""Compiling a replay that an eager caller repeats.

A replay takes each step through Python, which for small arrays is most of its time. So when the
same one comes again, it is compiled. A replay that comes once compiles nothing new.

The compiled replay is used only if it makes nothing dense and gives the structure that the first
gave. So warnings, errors and the types of the results are those of a replay step by step.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy
from jax.extend.core import Literal

from .._dispatch import programs, table
from .._jaxpr import Equation, Program, is_program, opened
from .._options import get_options
from ..containers.sparse import SparseArray
from ..containers.sparse.plan import memo
from .densify import Declined, keeping_structure
from .step import is_under_transform

Replay = Callable[[Sequence[Any]], Any]

# Their other parameters say how to differentiate, which an eager call does not do.
_HAVE_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")
# What a rule may raise when it gets tracers in place of the concrete values that it had.
_NEEDS_VALUES = (TypeError, ValueError, IndexError, AttributeError, NotImplementedError)
_CALLS_WITH_A_PATTERN = 32


def fingerprint(program: Program) -> Hashable:
    """A key that two programs share only if they compute the same from the same constants."""
    jaxpr = opened(program)
    places = {var: i for i, var in enumerate((*jaxpr.constvars, *jaxpr.invars))}

    def operand_key(atom: Any) -> Hashable:
        return _constant_key(atom.val, atom.aval) if isinstance(atom, Literal) else places[atom]

    key: list[Hashable] = [var.aval for var in places]
    for equation in jaxpr.eqns:
        key.append((*_step_key(equation), *map(operand_key, equation.invars)))
        places.update({var: len(places) + i for i, var in enumerate(equation.outvars)})
    return *key, *map(operand_key, jaxpr.outvars)


def _constant_key(value: Any, aval: Any) -> Hashable:
    if jnp.issubdtype(aval.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    return aval, numpy.asarray(value).tobytes()


def _step_key(equation: Equation) -> tuple[Hashable, ...]:
    parameters = equation.params.items()
    if equation.primitive.name in _HAVE_DERIVATIVES:
        return equation.primitive, *(_parameter_key(x) for _, x in parameters if is_program(x))
    return equation.primitive, equation.ctx, *((name, _parameter_key(x)) for name, x in parameters)


def _parameter_key(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_parameter_key, value))
    if not is_program(value):
        return value
    # Held constants may be large, so a program that has some is only equal to itself.
    return value if getattr(value, "consts", ()) else fingerprint(value)


def _hash_of_structure(structure: jax.tree_util.PyTreeDef) -> int:
    """JAX's own hash leaves out the static data, such as a sparse pattern."""
    node_type, static = structure.node_data() or (None, None)
    static = tuple(static) if isinstance(static, list) else static  # a dict's keys
    return hash((node_type, static, *map(_hash_of_structure, structure.children())))


def is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | numpy.ndarray)


def summary(key: Hashable, values: Any) -> int | None:
    """A hash of a key, of the options, and of all that is static in the values.

    Keeping it keeps nothing large alive. It is None if there is no such hash, as when a container
    is no pytree.
    """
    leaves, structure = jax.tree.flatten(values)
    if not all(map(is_array, leaves)):
        return None
    types = [(type(leaf), jax.typeof(leaf)) for leaf in leaves]
    try:
        return hash((key, _hash_of_structure(structure), *types, *get_options().values()))
    except TypeError:  # a type's static data has no hash
        return None


def _may_be_traced(leaf: Any) -> bool:
    """Eager rules may read an index, to check it or to find a pattern."""
    return is_array(leaf) and leaf.dtype not in (jnp.int32, jnp.int64, jnp.uint32, jnp.uint64)


def sparse_among(values: Any) -> list[SparseArray]:
    """The ``SparseArray``s in a pytree. Flattening a new one costs more than most calls on it."""
    nodes = jax.tree.leaves(values, lambda x: isinstance(x, SparseArray))
    return [x for x in nodes if isinstance(x, SparseArray)]


def _has_new_pattern(key: Hashable, operands: Sequence[Any]) -> bool:
    """A pattern is slow to compile for, and its eager rules are quick without that."""
    patterns = {id(x._state.pattern): x._state.pattern for x in sparse_among(operands)}
    records = [memo.visits(pattern, (repeated, hash(key))) for pattern in patterns.values()]
    for record in records:
        record.count += 1
    return any(record.count < _CALLS_WITH_A_PATTERN for record in records)


class _CompiledReplay(programs.Program):
    """A replay as a function of its operands' leaves."""

    __slots__ = ("_results",)

    def __init__(self, replay: Replay, structure: Any, weight: int) -> None:
        results: list[Any] = []

        def lifted(*leaves: Any) -> list[Any]:
            with keeping_structure():
                found, result_structure = jax.tree.flatten(replay(structure.unflatten(leaves)))
            results.append(result_structure)
            return found

        super().__init__(lifted, weight)
        self._results = results

    def __call__(self, leaves: list[Any]) -> Any:
        found = self.jitted(*leaves)
        return self._results[-1].unflatten(found)


def repeated(key: Hashable, replay: Replay, operands: Sequence[Any], after: int = 1) -> Any:
    """``replay(operands)``, which is compiled if an eager caller keeps asking for it.

    Args:
      key: equal keys must stand for replays that do the same.
      replay: a pure function, which closes over no large array.
      operands: arrays and containers.
      after: how many calls run step by step first.
    """
    if is_under_transform() or _has_new_pattern(key, operands):
        return replay(operands)
    leaves, structure = jax.tree.flatten(list(operands))
    digest = summary(key, operands) if all(map(_may_be_traced, leaves)) else None
    if digest is None:
        return replay(operands)
    program_key = repeated, digest, key, structure
    program = programs.find(program_key)
    if isinstance(program, _CompiledReplay):
        return program(leaves) if program.is_usable else replay(operands)
    calls, outline = table.current.memo.get((repeated, digest), (0, None))
    if outline is None or calls < after:
        results = replay(operands)
        table.current.remember((repeated, digest), (calls + 1, summary(None, results)))
        return results
    # A pattern that the key keeps alive is about as large as the values that it goes with.
    program = _CompiledReplay(replay, structure, weight=sum(leaf.nbytes for leaf in leaves))
    programs.keep(program_key, program)
    program.is_usable = False  # until it is seen to work
    try:
        results = program(leaves)
    except (Declined, *_NEEDS_VALUES):
        return replay(operands)
    program.is_usable = summary(None, results) == outline
    return results if program.is_usable else replay(operands)
