"""Replacing a file all at once."""

import contextlib
import functools
import os
import secrets
import stat
from collections.abc import Iterator
from typing import IO, Any

File = str | bytes | os.PathLike[Any] | IO[bytes]


@contextlib.contextmanager
def open_for_saving(file: File, suffix: str = "") -> Iterator[IO[bytes]]:
    """Open a path so that it ends up with either its old content or all of the new.

    Args:
      file: a path. An open file is passed through, and a pipe or a device is written to in place.
      suffix: is added to a path that lacks it.

    Returns:
      A context manager that gives a binary stream.

    Raises:
      OSError: if the path cannot be written.

    Examples:
      >>> with extend.open_for_saving("notes", ".txt") as stream:
      ...     _ = stream.write(b"whole")
      >>> import pathlib
      >>> pathlib.Path("notes.txt").read_text()
      'whole'
    """
    if not isinstance(file, str | bytes | os.PathLike):
        yield file
        return
    path = os.fsdecode(file)
    path = path if path.endswith(suffix) else path + suffix
    old = os.stat(path).st_mode if os.path.exists(path) else None
    if old is not None and not stat.S_ISREG(old):
        with open(path, "wb") as stream:
            yield stream
        return
    path = os.path.realpath(path)
    draft = os.path.join(os.path.dirname(path), f".{secrets.token_hex(8)}.tmp")
    # Until it is complete, the draft of an existing file is for its owner alone.
    opener = functools.partial(os.open, mode=0o666 if old is None else old & 0o600)
    try:
        with open(draft, "xb", opener=opener) as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        if old is not None:
            os.chmod(draft, stat.S_IMODE(old))
        os.replace(draft, path)
    except OSError as error:
        if error.filename == draft:
            raise type(error)(error.errno, error.strerror, path) from None
        raise
    finally:
        with contextlib.suppress(OSError):
            os.remove(draft)
