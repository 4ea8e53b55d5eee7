"""The file itself: an uncompressed zip of a JSON manifest and raw array bytes."""

import contextlib
import json
import math
import os
import secrets
import shutil
import zipfile
from collections.abc import Iterator
from typing import IO, Any

import jax.numpy as jnp
import numpy

from .._errors import FileFormatError
from .codecs import decode, encode

VERSION = 1
MANIFEST = "jnpdispatch.json"
_FIRST_NAME_AT = 30  # where a zip's first local header keeps its member's name
_CORRUPTION = (
    zipfile.BadZipFile,
    ArithmeticError,
    AttributeError,
    EOFError,
    LookupError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
)


@contextlib.contextmanager
def open_for_saving(file: Any, suffix: str = "") -> Iterator[IO[bytes]]:
    """Open a path so that it ends up with either its old content or all of the new.

    ``suffix`` is added to a path that lacks it. An open file is passed through.
    """
    if hasattr(file, "write"):
        yield file
        return
    path = os.fsdecode(file)
    path = os.path.realpath(path if path.endswith(suffix) else path + suffix)
    draft = os.path.join(os.path.dirname(path), f".{secrets.token_hex(8)}.tmp")
    try:
        with open(draft, "xb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        if os.path.exists(path):
            shutil.copymode(path, draft)
        os.replace(draft, path)
    except OSError as error:
        if error.filename == draft:
            raise type(error)(error.errno, error.strerror, path) from None
        raise
    finally:
        with contextlib.suppress(OSError):
            os.remove(draft)


def _dtype_name(dtype: numpy.dtype[Any]) -> str:
    if dtype.names:
        raise ValueError("np.save: a structured array cannot be saved beside containers.")
    # NumPy has no code for types like bfloat16, only a name.
    return dtype.name if dtype.isbuiltin == 2 else dtype.str


def write(file: Any, suffix: str, content: Any) -> None:
    arrays: list[numpy.ndarray] = []
    root = encode(content, arrays)
    described = [{"dtype": _dtype_name(a.dtype), "shape": a.shape} for a in arrays]
    manifest = json.dumps({"version": VERSION, "root": root, "arrays": described})
    with open_for_saving(file, suffix) as stream, zipfile.ZipFile(stream, "w") as archive:
        archive.writestr(zipfile.ZipInfo(MANIFEST), manifest)
        for i, array in enumerate(arrays):
            with archive.open(f"{i}.bin", "w", force_zip64=True) as member:
                member.write(numpy.ascontiguousarray(array).reshape(-1).view(numpy.uint8).data)


def is_ours(file: Any) -> bool:
    """Whether a path or an open file starts as ours do. It leaves the position as it was."""
    length = _FIRST_NAME_AT + len(MANIFEST)
    try:
        if hasattr(file, "read"):
            position = file.tell()
            head = file.read(length)
            file.seek(position)
        elif os.path.isfile(os.fspath(file)):
            with open(file, "rb") as stream:
                head = stream.read(length)
        else:
            return False
    except (AttributeError, OSError, TypeError, ValueError):
        return False  # jax.numpy.load will say what is wrong
    if not isinstance(head, bytes) or not head.startswith(b"PK\x03\x04"):
        return False
    # No zip is as short as our header, so a file cut off within it is broken whoever wrote it.
    return MANIFEST.encode().startswith(head[_FIRST_NAME_AT:])


def _member(archive: zipfile.ZipFile, name: str, limit: int) -> bytes:
    info = archive.getinfo(name)
    if info.compress_type != zipfile.ZIP_STORED or max(info.file_size, info.compress_size) > limit:
        raise FileFormatError(f"{name} is compressed, or declares more bytes than the file has")
    return archive.read(info)


def _array(data: bytes, described: dict[str, Any]) -> numpy.ndarray:
    name, shape = described["dtype"], described["shape"]
    dtype = numpy.dtype(getattr(jnp, name) if name.isidentifier() else name)
    if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize != len(data):
        raise FileFormatError(f"an array declares the shape {shape} but has {len(data)} bytes")
    return numpy.frombuffer(data, dtype).reshape(shape).astype(dtype.newbyteorder("="))


def read(file: Any) -> Any:
    name = getattr(file, "name", "the file") if hasattr(file, "read") else os.fsdecode(file)
    try:
        with zipfile.ZipFile(file) as archive:
            assert archive.fp is not None
            left = archive.fp.seek(0, os.SEEK_END)
            manifest = json.loads(_member(archive, MANIFEST, left))
            if manifest["version"] != VERSION:
                raise FileFormatError(
                    f"it has format version {manifest['version']}, and this release reads only "
                    f"version {VERSION}. Upgrade jnpdispatch to read a newer file"
                )
            arrays = {}
            for i, described in enumerate(manifest["arrays"]):
                arrays[i] = _array(_member(archive, f"{i}.bin", left), described)
                left -= arrays[i].nbytes
        return decode(manifest["root"], arrays)
    except FileFormatError as error:
        raise FileFormatError(f"np.load cannot read {name}: {error}.") from None
    except _CORRUPTION as error:
        raise FileFormatError(
            f"np.load cannot read {name}: it is truncated or corrupt "
            f"({type(error).__name__}: {error})."
        ) from error
