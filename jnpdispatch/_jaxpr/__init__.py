"""Reading traced programs, for ``lift``, Jacobian detection, ``DynamicArray.map`` and maps.

``walk`` is the one loop over a program. ``nested`` unpacks an equation that holds programs, and
``is_understood`` checks a primitive's parameters. What they do not recognise is never guessed at:
the caller takes it as an unknown primitive, which costs structure but no correctness.
"""

from .closures import Closure, close
from .parameters import is_understood
from .programs import (
    Equation,
    Program,
    evaluate,
    is_function,
    is_program,
    live_equations,
    opened,
    shapes_of,
    types_of,
    walk,
    within,
)
from .unpacking import PLAIN_CALLS, Called, Cond, LinearSolve, Scan, While, nested

__all__ = [
    "PLAIN_CALLS",
    "Called",
    "Closure",
    "Cond",
    "Equation",
    "LinearSolve",
    "Program",
    "Scan",
    "While",
    "close",
    "evaluate",
    "is_function",
    "is_program",
    "is_understood",
    "live_equations",
    "nested",
    "opened",
    "shapes_of",
    "types_of",
    "walk",
    "within",
]
