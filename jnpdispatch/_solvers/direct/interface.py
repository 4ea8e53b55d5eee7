"""What a sparse factoriser must provide. Nothing else knows how one stores its factors.

A factoriser may be quick and careless, since ``factors.py`` has each of its solutions judged.
"""

import abc
import importlib
import types
from typing import TypeAlias

import scipy
from numpy.typing import NDArray

# On the host: square, in double precision, finite, and with sorted indices and no duplicates.
CSC: TypeAlias = "scipy.sparse.csc_array"
HostSlogdet = tuple[complex, float]


class Factorisation(abc.ABC):
    """The factors of one matrix."""

    @abc.abstractmethod
    def solve(self, b: NDArray, is_transposed: bool) -> NDArray:
        """Solve for the columns of ``b``, which has the matrix's dtype."""

    def slogdet(self) -> HostSlogdet | None:
        """The determinant's sign and logarithm, or None if the library does not tell them."""
        return None

    def inverse_at(self, rows: NDArray, columns: NDArray) -> NDArray | None:
        """``inv(A)[rows, columns]``, or None if the library cannot find that cheaply."""
        return None


class Analysis(abc.ABC):
    """What a factoriser knows of one pattern, above all its ordering. It serves for any values.

    A library that finds the ordering only while it factorises may note it then.
    """

    def __init__(self, matrix: CSC) -> None:  # noqa: B027  (some have nothing to do yet)
        """Analyse the pattern of ``matrix``, and keep no reference to it."""

    @abc.abstractmethod
    def factorise(self, matrix: CSC, is_definite: bool) -> Factorisation | None:
        """The factors, or None if the matrix is singular or does not suit this factoriser.

        Args:
          matrix: one with this pattern.
          is_definite: whether the user says that it is positive definite, which may be wrong.
        """


def optional(package: str, extra: str, who: str) -> types.ModuleType:
    """Import a package that only an extra installs."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(f"{who} needs {package}: pip install 'jnpdispatch[{extra}]'") from error
