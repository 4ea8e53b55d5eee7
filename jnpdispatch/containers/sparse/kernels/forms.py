"""Each product as a trilinear form: it has three roles, and any two of them give the third.

So the derivatives of a product are products of the same form. Operands have the shape
``(batch, length, columns)``, where a matrix's values have one column.
"""

import dataclasses

from ..coordinates import Shape
from ..pattern import Pattern

VALUES, X, Y = range(3)  # the roles of Matrix, Shard and Listed
LEFT, RIGHT, PRODUCT = range(3)  # the roles of Pair and ListedPair


@dataclasses.dataclass(frozen=True)
class Matrix:
    """``y·(A @ x)``, which gives ``A @ x``, ``A.T @ y`` and the entries of ``outer(y, x)``."""

    pattern: Pattern

    @property
    def lengths(self) -> tuple[int, ...]:
        return self.pattern.layout.size, *self.pattern.shape[::-1]


@dataclasses.dataclass(frozen=True)
class Shard:
    """The same for one device's share of a ``ShardedMatrix``. Its rows and columns are operands."""

    lengths: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Listed:
    """The same for entries in any order. Their listing, as in ``xla_listed.py``, is operands."""

    shape: Shape
    capacity: int

    @property
    def lengths(self) -> tuple[int, ...]:
        return self.capacity, *self.shape[::-1]


@dataclasses.dataclass(frozen=True)
class Pair:
    """``sum(C * (A @ B))``, where ``C`` has an entry for every scalar product."""

    patterns: tuple[Pattern, Pattern, Pattern]

    @property
    def lengths(self) -> tuple[int, ...]:
        return tuple(pattern.layout.size for pattern in self.patterns)


@dataclasses.dataclass(frozen=True)
class ListedPair:
    """The same for three listings in row-major order, which are operands."""

    shape: Shape  # the lengths i, j and k of "ij,jk->ik"
    lengths: tuple[int, ...]


Form = Matrix | Shard | Listed | Pair | ListedPair


def inputs(output: int) -> list[int]:
    """The roles of the two operands that give this one."""
    return [role for role in range(3) if role != output]


def has_columns(form: Form, role: int) -> bool:
    return role != VALUES and not isinstance(form, Pair | ListedPair)


def result_core(form: Form, output: int, second: Shape) -> tuple[int, int]:
    """The shape of one item of the result."""
    return form.lengths[output], second[2] if has_columns(form, output) else 1
