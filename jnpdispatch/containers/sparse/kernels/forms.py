"""Each product as a trilinear form: it has three roles, and any two of them give the third.

So the derivatives of a product are products of the same form. Operands have the shape
``(batch, length, columns)``, where a matrix's values have one column.
"""

import dataclasses

from ..pattern import Pattern

VALUES, X, Y = range(3)  # the roles of Matrix and Shard
LEFT, RIGHT, PRODUCT = range(3)  # the roles of Pair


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
class Pair:
    """``sum(C * (A @ B))``, where ``C`` has an entry for every scalar product."""

    patterns: tuple[Pattern, Pattern, Pattern]

    @property
    def lengths(self) -> tuple[int, ...]:
        return tuple(pattern.layout.size for pattern in self.patterns)


Form = Matrix | Shard | Pair


def inputs(output: int) -> list[int]:
    """The roles of the two operands that give this one."""
    return [role for role in range(3) if role != output]


def has_columns(form: Form, role: int) -> bool:
    return role != VALUES and not isinstance(form, Pair)


def result_shape(
    form: Form, output: int, first: tuple[int, ...], second: tuple[int, ...]
) -> tuple[int, ...]:
    batch = second[0] if first[0] == 1 else first[0]
    return batch, form.lengths[output], second[2] if has_columns(form, output) else 1
