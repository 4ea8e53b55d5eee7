"""The vocabulary of the catalog: families, traits, roles and entries."""

import enum
import functools
from typing import NamedTuple


class _Tag(enum.Enum):
    __hash__ = object.__hash__  # Enum's own is written in Python, and these are dictionary keys


class Family(_Tag):
    """What kind of thing a function does. Each function has exactly one family.

    Examples:
      >>> extend.info(np.cumsum).family is extend.SCAN is extend.Family.SCAN
      True
    """

    ELEMENTWISE = "elementwise"
    REDUCTION = "reduction"
    SCAN = "scan"
    CONTRACTION = "contraction"
    REARRANGEMENT = "rearrangement"
    INDEXING = "indexing"
    CREATION = "creation"
    CONVERSION = "conversion"
    QUERY = "query"
    ORDERING = "ordering"
    STATISTICS = "statistics"
    SIGNAL = "signal"
    POLYNOMIAL = "polynomial"
    LINALG = "linalg"
    FFT = "fft"
    RANDOM = "random"
    FILE = "file"
    UTILITY = "utility"
    UNCLASSIFIED = "unclassified"


class Trait(_Tag):
    """A property of a function that can be tested numerically. A member's value is its meaning.

    Examples:
      >>> extend.ZERO_ABSORBING.value
      'elementwise, with f(0, y) = f(x, 0) = 0'
      >>> extend.ZERO_ABSORBING in extend.info(np.multiply).traits
      True
    """

    ZERO_PRESERVING_UNARY = "elementwise, with f(0) = 0"
    ZERO_PRESERVING_BINARY = "elementwise, with f(0, 0) = 0"
    ZERO_ABSORBING = "elementwise, with f(0, y) = f(x, 0) = 0"
    HOMOGENEOUS = "scaling all data operands by c > 0 scales the result by c"
    SCALE_INVARIANT = "scaling all data operands by c > 0 leaves the result as it is"
    MULTILINEAR = "scaling any one data operand by c > 0 scales the result by c"
    PREDICATE = "the result is boolean"
    FLATTENING = "with no axis, the operands are read as flat vectors"
    METADATA = "the result depends on shapes and dtypes alone"


class Role(_Tag):
    """What a function does with a parameter.

    Examples:
      >>> {name: role.name for name, role in extend.info(np.take_along_axis).roles.items()}
      {'arr': 'DATA', 'indices': 'INDEX', 'axis': 'AXIS'...}
    """

    DATA = "data"
    MASK = "mask"
    INDEX = "index"
    EXPONENT = "exponent"  # data, except that jnp treats a Python integer specially
    AXIS = "axis"


class Output(enum.Enum):
    """The structure of a function's result on plain arrays.

    Examples:
      >>> [extend.info(f).output.name for f in (np.sin, np.modf, np.unique, np.shape)]
      ['ARRAY', 'ARRAYS', 'VARIES', 'OBJECT']
    """

    ARRAY = "array"
    ARRAYS = "arrays"  # a tuple or a list
    VARIES = "varies"  # one array or several, depending on the arguments
    OBJECT = "object"


class Operand(NamedTuple):
    """An array parameter. Those given by position are the ones that signatures match."""

    parameter: int | str
    role: Role
    is_sequence: bool


class Entry(NamedTuple):
    name: str  # shared by all of a function's aliases
    family: Family
    operands: tuple[Operand, ...]
    output: Output
    traits: frozenset[Trait] = frozenset()
    is_foreign: bool = False  # not one of ours, so its name may not be unique


AXIS_PARAMETERS = frozenset({"axis", "axes", "axis1", "axis2", "axisa", "axisb", "axisc"})


@functools.cache
def parse_operands(text: str) -> tuple[Operand, ...]:
    """Read ``"_ data[] where:mask"``: skip one, a sequence of data, and a mask by name."""
    operands = []
    for position, word in enumerate(text.split()):
        if word != "_":
            name, _, role = word.rpartition(":")
            is_sequence = role.endswith("[]")
            operands.append(Operand(name or position, Role(role.removesuffix("[]")), is_sequence))
    return tuple(operands)


def entries(
    family: Family, operands: str, names: str, output: Output = Output.ARRAY, prefix: str = ""
) -> dict[str, Entry]:
    """Entries for functions that share their roles. ``a=b`` makes ``b`` an alias of ``a``."""
    parsed = parse_operands(operands)
    table = {}
    for group in names.split():
        aliases = [prefix + alias for alias in group.split("=")]
        table.update(dict.fromkeys(aliases, Entry(aliases[0], family, parsed, output)))
    return table
