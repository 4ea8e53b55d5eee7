"""The file itself: an uncompressed zip of a JSON manifest and raw array bytes."""

import contextlib
import json
import math
import os
import re
import shutil
import tempfile
import zipfile
from typing import IO, Any

import jax
import jax.numpy as jnp
import numpy

from .._errors import FileFormatError
from .codecs import decode, encode
from .saving import File, open_for_saving
from .streams import Truncated, end_of_zip

VERSION = 1
MANIFEST = "jnpdispatch.json"
_NAME_AT = 30  # where a zip's first local header keeps its member's name
_MANIFEST_AT = _NAME_AT + len(MANIFEST)
_MANIFEST_START = re.compile(rb'\{"version": \d+, "root"')
_MOST_IN_MEMORY = 2**26
# What zipfile raises for a damaged zip, and seeking for a damaged size.
_BROKEN_ZIP = (zipfile.BadZipFile, EOFError, KeyError, OverflowError, RuntimeError, ValueError)


def _dtype_name(dtype: numpy.dtype[Any]) -> str:
    if dtype.names:
        raise ValueError("np.save: a structured array cannot be saved beside containers.")
    # NumPy has no code for types like bfloat16, only a name.
    return dtype.name if dtype.isbuiltin == 2 else dtype.str


def _write_zip(stream: IO[bytes], manifest: str, arrays: list[numpy.ndarray]) -> None:
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr(zipfile.ZipInfo(MANIFEST), manifest)
        for i, array in enumerate(arrays):
            with archive.open(f"{i}.bin", "w", force_zip64=True) as member:
                member.write(numpy.ascontiguousarray(array).reshape(-1).view(numpy.uint8).data)


def write(file: File, suffix: str, content: object) -> None:
    arrays: list[numpy.ndarray] = []
    with jax.enable_x64(True):  # else 64-bit values, such as SciPy's, are rounded on the way
        root = encode(content, arrays)
    described = [{"dtype": _dtype_name(a.dtype), "shape": a.shape} for a in arrays]
    manifest = json.dumps({"version": VERSION, "root": root, "arrays": described})
    with open_for_saving(file, suffix) as stream:
        if stream is not file and stream.seekable():
            return _write_zip(stream, manifest, arrays)
        # zipfile goes back to fill in sizes, which a pipe, gzip or an appended file cannot do.
        with tempfile.SpooledTemporaryFile(_MOST_IN_MEMORY) as whole:
            _write_zip(whole, manifest, arrays)
            whole.seek(0)
            shutil.copyfileobj(whole, stream)


def _head(file: Any) -> object:
    if isinstance(file, str | bytes | os.PathLike):
        if os.path.isfile(file):
            with open(file, "rb") as stream:
                return stream.read(2 * _MANIFEST_AT)
    elif all(hasattr(file, name) for name in ("read", "seek", "tell")):
        position = file.tell()
        head = file.read(2 * _MANIFEST_AT)
        file.seek(position)
        return head
    return None


def is_ours(file: object) -> bool:
    """Whether a path or an open file starts as ours do. It leaves the position as it was."""
    try:
        head = _head(file)
    except (OSError, ValueError):
        return False  # jax.numpy.load will say what is wrong
    if not isinstance(head, bytes):
        return False
    # No zip is as short as our header, so a file cut off within it is broken whoever wrote it.
    is_cut = head.startswith(b"PK\x03\x04") and len(head) < _MANIFEST_AT
    # Either mark will do, so that a file with damage to the other is still reported.
    is_named = head[_NAME_AT:_MANIFEST_AT] == MANIFEST.encode()
    return is_cut or is_named or bool(_MANIFEST_START.match(head, _MANIFEST_AT))


def _members(stream: IO[bytes]) -> dict[str, bytes]:
    """Those of the zip at the stream's position, which is left just past it."""
    start = stream.tell()
    end = end_of_zip(stream)
    with zipfile.ZipFile(Truncated(stream, end)) as archive:
        infos = archive.infolist()
        if archive.getinfo(MANIFEST).header_offset != start:
            raise zipfile.BadZipFile("its directory is another file's")
        if any(info.compress_type != zipfile.ZIP_STORED for info in infos):
            raise zipfile.BadZipFile("a member is compressed")
        if sum(max(info.file_size, info.compress_size) for info in infos) > end - start:
            raise zipfile.BadZipFile("it declares more bytes than it has")
        members = {info.filename: archive.read(info) for info in infos}
    stream.seek(end)
    return members


def _array(data: bytes | None, described: object) -> numpy.ndarray:
    match described:
        case {"dtype": str(name), "shape": list(shape)} if data is not None:
            try:
                dtype = numpy.dtype(getattr(jnp, name, name))
            except (SyntaxError, TypeError, ValueError):
                raise FileFormatError(f"an array has the unknown dtype {name!r}") from None
        case _:
            raise FileFormatError("an array is missing, or has no dtype and shape")
    is_shape = all(type(n) is int and n >= 0 for n in shape)
    if not is_shape or math.prod(shape) * dtype.itemsize != len(data):
        raise FileFormatError(f"an array declares the shape {shape} but has {len(data)} bytes")
    try:
        return numpy.frombuffer(data, dtype).reshape(shape).astype(dtype.newbyteorder("="))
    except ValueError as error:
        raise FileFormatError(f"an array is invalid ({error})") from error


def _content(stream: IO[bytes]) -> Any:
    try:
        members = _members(stream)
        manifest = json.loads(members[MANIFEST])
    except _BROKEN_ZIP as error:
        raise FileFormatError(f"it is truncated or corrupt ({error})") from error
    match manifest:
        case {"version": version} if version != VERSION:
            raise FileFormatError(
                f"it has format version {version}, and this release reads only version "
                f"{VERSION}. Upgrade jnpdispatch to read a newer file"
            )
        case {"version": _, "root": root, "arrays": list(described)}:
            arrays = {i: _array(members.pop(f"{i}.bin", None), d) for i, d in enumerate(described)}
            return decode(root, arrays)
    raise FileFormatError("its manifest is corrupt")


def read(file: File) -> Any:
    with contextlib.ExitStack() as stack:
        is_path = isinstance(file, str | bytes | os.PathLike)
        stream: Any = stack.enter_context(open(file, "rb")) if is_path else file  # type: ignore[arg-type]
        try:
            return _content(stream)
        except FileFormatError as error:
            name = getattr(stream, "name", "the file")
            raise FileFormatError(f"np.load cannot read {name}: {error}.") from error.__cause__
