"""The exceptions and warnings that users can catch."""

import contextvars
import os
import sys
import warnings

_PACKAGE_FOLDER = os.path.dirname(__file__) + os.sep

KEY_ADVICE = (
    "Unlike NumPy's, JAX's random functions take a key first, and then a shape: "
    "np.random.randint(np.random.key(0), (3,), 0, 5)."
)

# The step of a lifted program that is being replayed, which the user's traceback does not show.
origin = contextvars.ContextVar[object]("origin", default=None)


class DispatchError(TypeError):
    """No handler answers a call on these types. The message says what to do instead.

    Examples:
      >>> np.blockarray([[1.0], [2.0]]).tolist()
      Traceback (most recent call last):
      jnpdispatch.DispatchError: x.tolist(BlockArray): BlockArray does not support this call. ...
    """

    __module__ = "jnpdispatch"


class DensifyError(DispatchError):
    """A call would build a dense array that the densify policy forbids.

    Examples:
      >>> np.cos(np.sparse.eye(10**6))
      Traceback (most recent call last):
      jnpdispatch.DensifyError: np.cos(SparseArray): this needs a dense array of shape ...
    """

    __module__ = "jnpdispatch"


class DensifyWarning(UserWarning):
    """A call built the dense form of a compactly stored array.

    Examples:
      >>> import warnings
      >>> with warnings.catch_warnings(action="ignore", category=np.DensifyWarning):
      ...     print(np.cos(np.sparse.zeros(2)))
      [1. 1.]
    """

    __module__ = "jnpdispatch"


class RegistrationError(TypeError, ValueError):
    """A registration is malformed, or conflicts with an earlier one. Nothing was registered.

    Examples:
      >>> extend.rule(dict, np.sum)
      Traceback (most recent call last):
      jnpdispatch.RegistrationError: dict is not a container. Call extend.container on it first.
    """

    __module__ = "jnpdispatch"


class FileFormatError(ValueError):
    """A file is truncated, corrupt, or from a newer release.

    Examples:
      >>> import io
      >>> np.sparse.load(io.BytesIO(b"%%MatrixMarket matrix coordinate"))
      Traceback (most recent call last):
      jnpdispatch.FileFormatError: ...
    """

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
