"""``np.sparse.load`` and ``np.sparse.save``: what is common to the formats."""

import bz2
import gzip
import io
import os
import zlib
from collections.abc import Callable
from typing import IO, Any, NamedTuple

import jax
import numpy

from jnpdispatch import extend

from ..array import SparseArray, from_coo, to_scipy_coo
from ..coordinates import group, linearize
from . import market, npz, other_formats
from .convert import asarray

File = str | os.PathLike[str] | IO[Any]

_OPENERS: dict[bytes, Callable[[IO[bytes]], Any]] = {b"\x1f\x8b": gzip.open, b"BZ": bz2.open}
_ALWAYS_ALLOWED = 2**28  # bytes; a constant array compresses a thousandfold
_MOST_EXPANSION = 50  # the text of a matrix compresses 3 to 15 times


def _expanded(data: bytes, most_bytes: int) -> bytes:
    if data[:2] not in _OPENERS:
        return data
    content = io.BytesIO()
    try:
        with _OPENERS[data[:2]](io.BytesIO(data)) as stream:
            while piece := stream.read(2**22):
                content.write(piece)
                npz.check_size(content.tell(), most_bytes)
    except (EOFError, OSError, zlib.error) as error:
        raise ValueError(f"it is truncated or corrupt ({error})") from error
    return content.getvalue()


def _parse(data: bytes, most_bytes: int) -> Any:
    data = _expanded(data, most_bytes)
    other_formats.refuse(data)
    return npz.read(data, most_bytes) if data.startswith(b"PK") else (market.read(data),) * 2


def _narrowed(matrix: Any, name: object) -> SparseArray:
    """Add up duplicates without narrowing them, and see that the sums fit in JAX's."""
    stored = matrix.dtype.newbyteorder("=")
    order, firsts, _ = group(linearize(matrix.coords, matrix.shape, matrix.nnz))
    values = matrix.data[order]
    if stored.kind in "iu" and len(firsts) < len(values):
        values = values.astype(object)  # Python's integers do not wrap
    values = numpy.add.reduceat(values, firsts, dtype=values.dtype.type)
    extend.check_fits(values, f"np.sparse.load: the values in {name}", stored)
    values = values.astype(jax.dtypes.canonicalize_dtype(stored))
    return from_coo(values, [c[order[firsts]] for c in matrix.coords], matrix.shape)


def load(file: File, *, max_bytes: int | None = None) -> SparseArray:
    """Read SciPy's ``.npz`` or Matrix Market, gzipped or not, from a path or a binary file.

    The format is told by the content, not by the name. Values that are too large for JAX's dtype
    raise ``OverflowError``.

    Args:
      file: a path, or an open file.
      max_bytes: the most that a compressed file may expand to. By default, 50 times its size, or
        256 MiB if that is more.

    Returns:
      A :class:`~jnpdispatch.SparseArray`.

    Raises:
      FileFormatError: if the file is damaged, or in neither format.

    Examples:
      >>> import io
      >>> text = b"%%MatrixMarket matrix coordinate real general\\n2 2 1\\n1 2 5\\n"
      >>> print(np.sparse.load(io.BytesIO(text)))
      [[0. 5.]
       [0. 0.]]
    """
    found = read(file, max_bytes)
    return _narrowed(found.entries, found.name)


class Contents(NamedTuple):
    """A checked file, as SciPy's matrices."""

    name: object
    entries: Any  # as COO, which may have duplicates
    as_saved: Any  # in the class that the file names


def read(file: File, max_bytes: int | None) -> Contents:
    if isinstance(file, str | bytes | os.PathLike):
        with open(name := os.fspath(file), "rb") as stream:
            data = stream.read()
    else:
        name, data = getattr(file, "name", "the file"), file.read()
    if max_bytes is None:
        max_bytes = max(_MOST_EXPANSION * len(data), _ALWAYS_ALLOWED)
    try:
        matrix, original = _parse(data.encode() if isinstance(data, str) else data, max_bytes)
    except ValueError as error:
        raise extend.FileFormatError(
            f"np.sparse.load cannot read {name} as SciPy's .npz or as Matrix Market: {error}"
        ) from error
    return Contents(name, matrix, original)


def save(file: File, matrix: Any) -> None:
    """Write Matrix Market to a ``.mtx`` or ``.mtx.gz`` path, and else SciPy's ``.npz``.

    ``.npz`` is added to a path with none of those endings. Writing to a path is atomic.

    Args:
      file: a path, or an open binary file.
      matrix: a sparse matrix with concrete values.

    Returns:
      None.

    Examples:
      >>> import io
      >>> np.sparse.save(file := io.BytesIO(), np.sparse.eye(2))
      >>> np.sparse.load(io.BytesIO(file.getvalue()))
      SparseArray(float32[2,2], nnz=2)
    """
    name = os.fsdecode(file).lower() if isinstance(file, str | bytes | os.PathLike) else ""
    is_market, content = name.endswith((".mtx", ".mtx.gz")), io.BytesIO()
    if extend.find_wrapper(matrix) is not None:
        matrix = extend.convert(matrix, SparseArray, "np.sparse.save")
    with jax.enable_x64(True):  # else 64-bit values, such as SciPy's, are rounded on the way
        entries = to_scipy_coo(asarray(matrix), "np.sparse.save")
    (market if is_market else npz).write(content, entries)
    has_ending = is_market or name.endswith((".npz", ".npz.gz"))
    is_gzip = has_ending and name.endswith(".gz")
    with extend.open_for_saving(file, "" if has_ending else ".npz") as stream:
        stream.write(gzip.compress(content.getbuffer()) if is_gzip else content.getbuffer())
