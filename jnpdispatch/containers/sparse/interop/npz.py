"""SciPy's ``.npz``. Every function here raises ``ValueError`` for a bad file.

SciPy before 1.17 saves only two index arrays, whatever the rank, so arrays that are not matrices
are written and read here, under the names that later versions use.
"""

import io
import math
import tokenize
import zipfile
import zlib
from typing import Any

import numpy
from numpy.lib import format as npy

# From zipfile, from zlib, and from NumPy's parser of headers.
_BROKEN_ZIP = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, tokenize.TokenError)
_NUMPYS_METHODS = {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}
_FORMATS = ("coo", "dia", "csr", "csc", "bsr")
_BROKEN_MATRIX = (AttributeError, LookupError, NotImplementedError, OverflowError, TypeError)


def _arrays(data: bytes, most_bytes: int) -> dict[str, Any]:
    """The members, once it is seen that they are as large as they say and within the limit."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        _check_is_numpys(archive.namelist())
        check_size(sum(info.file_size for info in archive.infolist()), most_bytes)
        if not {info.compress_type for info in archive.infolist()} <= _NUMPYS_METHODS:
            raise ValueError("it is compressed in a way that NumPy never uses")
        arrays = {}
        for info in archive.infolist():
            if info.filename.endswith(".npy"):
                with archive.open(info) as member:
                    is_first_version = npy.read_magic(member) == (1, 0)
                    header = (
                        npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
                    )
                    shape, _, dtype = header(member)
                    if math.prod(shape) * dtype.itemsize > info.file_size:
                        raise ValueError(f"{info.filename} declares more values than it holds")
                    member.seek(0)
                    arrays[info.filename.removesuffix(".npy")] = npy.read_array(member)
    return arrays


def _check_is_numpys(names: list[str]) -> None:
    if "jnpdispatch.json" in names:
        raise ValueError("np.save or np.savez wrote it. Read it with np.load")
    if names and not any(name.endswith(".npy") for name in names):
        member = next((name for name in names if ".mtx" in name.lower()), names[0])
        raise ValueError(
            f"it is a zip archive of other files. Unpack it, or pass "
            f"zipfile.ZipFile(path).open({member!r}) in place of the path"
        )


def check_size(size: int, most_bytes: int) -> None:
    if size > most_bytes:
        raise ValueError(
            f"it expands to more than {most_bytes:,} bytes. To allow that, pass max_bytes="
        )


def _matrix(arrays: dict[str, Any], most_bytes: int) -> Any:
    import scipy.sparse

    if numpy.any(arrays.get("fill_value", 0) != 0):
        raise ValueError(
            f"its fill value is {arrays['fill_value']}, and a sparse array's is 0. Read it with "
            "pydata's sparse.load_npz, and subtract the fill value"
        )
    # pydata's sparse names no format.
    kind = arrays["format"].astype(str).item() if "format" in arrays else "coo"
    shape = tuple(arrays["shape"].tolist())
    interface = "array" if arrays.get("_is_array") or len(shape) != 2 else "matrix"
    cls = {name: getattr(scipy.sparse, f"{name}_{interface}") for name in _FORMATS}[kind]
    if kind == "coo":
        coords = arrays["coords"] if "coords" in arrays else [arrays["row"], arrays["col"]]
        return cls((arrays["data"], tuple(coords[-len(shape) :])), shape)
    if kind == "dia":
        check_size(4 * shape[0], most_bytes)  # converting it makes a pointer for each row
        return cls((arrays["data"], arrays["offsets"]), shape)
    matrix = cls((arrays["data"], arrays["indices"], arrays["indptr"]), shape)
    matrix.check_format(full_check=True)  # SciPy's C++ trusts the index pointers
    return matrix


def read(data: bytes, most_bytes: int) -> tuple[Any, Any]:
    """The matrix as COO, which may have duplicates, and in the class that was saved."""
    try:
        arrays = _arrays(data, most_bytes)
    except _BROKEN_ZIP as error:
        raise ValueError(f"it is truncated or corrupt ({error})") from error
    try:
        matrix = _matrix(arrays, most_bytes)
        return matrix.tocoo(), matrix
    except _BROKEN_MATRIX as error:
        raise ValueError(f"its members, {sorted(arrays)}, are not a sparse matrix") from error


def write(stream: io.BytesIO, matrix: Any) -> None:
    import scipy.sparse

    if matrix.ndim == 2:  # CSR, unless its pointer for each row would dwarf the entries
        is_compact = matrix.shape[0] <= max(4 * matrix.nnz, 2**20)
        scipy.sparse.save_npz(stream, matrix.tocsr() if is_compact else matrix)
    else:
        members = {"coords": matrix.coords, "shape": matrix.shape, "data": matrix.data}
        numpy.savez_compressed(stream, format=b"coo", _is_array=True, **members)
