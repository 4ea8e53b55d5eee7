"""Forwarding calls to a type's own ``__array_function__`` and ``__array_ufunc__``."""

from typing import Any

import numpy

from .._dispatch import table
from .._dispatch.call import Call
from .._dispatch.register import ANY, add_rule, container
from .._errors import RegistrationError
from .._operators import Operators


def _to_numpy_protocols(call: Call) -> Any:
    owners = [x for x in call.operands if isinstance(x, call._owner)]
    path = call.name.split(".")
    func: Any = numpy
    for name in path:
        func = getattr(func, name, None)
    ufunc = getattr(numpy, path[0], None)
    if isinstance(ufunc, numpy.ufunc):
        protocol, method = getattr(owners[0], "__array_ufunc__", None), (*path, "__call__")[1]
        if protocol is None or method == "at":  # NumPy's "at" works in place
            return NotImplemented
        return protocol(ufunc, method, *call.args, **call.kwargs)
    protocol = getattr(owners[0], "__array_function__", None)
    if func is None or protocol is None or call.options.inplace is not None:
        return NotImplemented
    return protocol(func, tuple({type(x) for x in owners}), call.args, call.kwargs)


def forward_to_numpy(cls: table.TypeRef, /, *, layer: str = "wrapper", **declaration: Any) -> None:
    """Declare a container whose own ``__array_ufunc__`` and ``__array_function__`` do the work.

    Whether the calls can be traced is up to the type.

    Args:
      cls: the class, or its dotted name.
      layer: as for :func:`container`.
      declaration: any other arguments of :func:`container`.

    Raises:
      RegistrationError: if the class has neither of those methods.

    Examples:
      >>> import pint
      >>> extend.forward_to_numpy("pint.Quantity")
      >>> print(np.sum(pint.Quantity([1.0, 2.0], "m")))
      3.0 meter
    """
    if isinstance(cls, type):
        protocols = [getattr(cls, name, None) for name in ("__array_ufunc__", "__array_function__")]
        if not any(protocols) or issubclass(cls, Operators):
            raise RegistrationError(
                f"{cls.__name__} has no __array_ufunc__ or __array_function__ of its own."
            )
    container(cls, layer=layer, **declaration)
    add_rule(cls, [ANY], table.Rule(_to_numpy_protocols, "goes to its own NumPy protocols."))
