"""The exceptions and warnings that users can catch."""

import contextvars
import os
import sys
import warnings

_PACKAGE_FOLDER = os.path.dirname(__file__) + os.sep

# The step of a lifted program that is being replayed, which the user's traceback does not show.
origin = contextvars.ContextVar[object]("origin", default=None)


class DispatchError(TypeError):
    """No handler answers a call on these types."""

    __module__ = "jnpdispatch"


class DensifyError(DispatchError):
    """A call would build a dense array that the densify policy forbids."""

    __module__ = "jnpdispatch"


class DensifyWarning(UserWarning):
    """A call built the dense form of a compactly stored array."""

    __module__ = "jnpdispatch"


class RegistrationError(TypeError, ValueError):
    """A registration is malformed, or conflicts with an earlier one."""

    __module__ = "jnpdispatch"


class FileFormatError(ValueError):
    """A file is truncated, corrupt, or from a newer release."""

    __module__ = "jnpdispatch"


def with_origin(message: str) -> str:
    """A message that also says which step of a lifted program it is about, if any."""
    return message if origin.get() is None else f"{message} It comes from {origin.get()}."


def warn_at_caller(warning: Warning) -> None:
    """Attribute a warning to the first frame outside this package."""
    level, frame = 2, sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE_FOLDER):
        level, frame = level + 1, frame.f_back
    warnings.warn(warning, stacklevel=level)
