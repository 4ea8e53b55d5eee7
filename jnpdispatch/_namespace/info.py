"""What the catalog says of a mirrored function."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .._catalog import Family, Output, Role, Trait
from .._dispatch.function import function_behind


class FunctionInfo(NamedTuple):
    """What the catalog says of a function. :func:`info` returns one.

    Attributes:
      name: the catalog's name for it, which its aliases share.
      family: what kind of thing it does.
      traits: what is true of it.
      roles: for each array or axis parameter, by name, what the function does with it.
      output: the structure of its result on plain arrays.

    Examples:
      >>> found = extend.info(np.abs)
      >>> found.name, found.family.name
      ('absolute', 'ELEMENTWISE')
    """

    name: str
    family: Family
    traits: frozenset[Trait]
    roles: dict[str, Role]
    output: Output


def info(func: Callable[..., Any]) -> FunctionInfo:
    """Look a mirrored function up in the catalog.

    Args:
      func: a function of jnpdispatch, or one from :func:`dispatchable` or :func:`mirror`.

    Returns:
      Its name, family, traits, roles and kind of output.

    Raises:
      TypeError: if it is any other function, such as ``jax.numpy.sum``.

    Examples:
      >>> extend.ZERO_PRESERVING_UNARY in extend.info(np.sin).traits
      True
    """
    function = function_behind(func)
    if function is None:
        raise TypeError(
            f"extend.info takes a function of jnpdispatch, such as np.sum, not {func!r}."
        )
    entry, parameters = function.entry, function.parameters
    roles = {name: role for name in parameters.order if (role := parameters.role(name))}
    return FunctionInfo(entry.name, entry.family, entry.traits, roles, entry.output)
