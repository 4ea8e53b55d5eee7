"""Finding where one zip ends, in a stream that may hold more after it.

``zipfile`` reads from the end of a file, and so would find the last of several saves.
"""

import io
import os
import struct
import zipfile
from typing import IO

_LOCAL, _END = b"PK\x03\x04", b"PK\x05\x06"
# After each record's signature come fixed fields. Those unpacked here are lengths of what follows.
_RECORDS = {
    b"PK\x01\x02": struct.Struct("<24x3H12x"),  # an entry of the directory
    b"PK\x06\x06": struct.Struct("<I4x"),  # the zip64 end
    b"PK\x06\x07": struct.Struct("<16x"),  # its locator
    _END: struct.Struct("<16xH"),
}
_LOCAL_FIELDS = struct.Struct("<2xH10xI4x2H")
_ZIP64_SIZE = struct.Struct("<12xQ")  # zipfile writes this extra field first
_SIZE_COMES_AFTER = 8
_MOST_BYTES = 2**43  # seeking further than a file system allows is an OSError


def _fields(stream: IO[bytes], layout: struct.Struct) -> tuple[int, ...]:
    data = stream.read(layout.size)
    if len(data) < layout.size:
        raise zipfile.BadZipFile("it ends early")
    return layout.unpack(data)


def end_of_zip(stream: IO[bytes]) -> int:
    """The position just past the zip that starts at the stream's position."""
    while (signature := stream.read(4)) == _LOCAL:
        flags, size, name, extra = _fields(stream, _LOCAL_FIELDS)
        if flags & _SIZE_COMES_AFTER:  # release 0.1.0 wrote so to a pipe
            return stream.seek(0, os.SEEK_END)
        start = stream.seek(name, os.SEEK_CUR) + extra
        if size == 2**32 - 1:
            (size,) = _fields(stream, _ZIP64_SIZE)
        if size > _MOST_BYTES:
            raise zipfile.BadZipFile("a member declares an absurd size")
        stream.seek(start + size)
    while signature in _RECORDS:
        end = stream.seek(sum(_fields(stream, _RECORDS[signature])), os.SEEK_CUR)
        if signature == _END:
            return end
        signature = stream.read(4)
    raise zipfile.BadZipFile("a record is missing")


class Truncated(io.BufferedIOBase):
    """A readable stream, as if it ended at a position."""

    def __init__(self, stream: IO[bytes], end: int) -> None:
        self._stream, self._end = stream, end

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._stream.tell(), os.SEEK_END: self._end}[whence]
        return self._stream.seek(max(origin + offset, 0))

    def read(self, size: int | None = -1) -> bytes:
        left = max(self._end - self._stream.tell(), 0)
        return self._stream.read(left if size is None or size < 0 else min(size, left))
