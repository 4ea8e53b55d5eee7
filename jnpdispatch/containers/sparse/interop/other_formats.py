"""Recognising files that hold a matrix in a format that ``np.sparse.load`` does not read."""

import re

_THEN = "and pass the matrix to np.sparse.asarray"
_SIGNS = {
    rb"MATLAB 7\.3": f"a MATLAB 7.3 file, which is HDF5. Read it with h5py or mat73, {_THEN}",
    rb"MATLAB \d": f"a MATLAB file. Read it with scipy.io.loadmat, {_THEN}",
    # Version 4 has no signature, but starts with five small integers and a variable's name.
    rb"[\0-\x34]\0\0\0.{8}[\0\1]\0\0\0.\0\0\0[a-z]\w*\0": (
        f"a MATLAB 4 file. Read it with scipy.io.loadmat, {_THEN}"
    ),
    rb"\x89HDF": f"an HDF5 file. Read it with h5py, {_THEN}",
    rb"\x93NUMPY": f"NumPy's .npy, which is dense. Read it with np.load, {_THEN}",
    rb"\x80[\2-\5]": "a pickle. If you trust it, read it with pickle.load",
    rb"\xfd7zXZ": "compressed with xz. Pass lzma.open(path) in place of the path",
    rb"\x28\xb5\x2f\xfd": "compressed with Zstandard. Unpack it first",
    rb"(?=.{0,99}\0).{257}ustar": "a tar archive. Unpack it, and load the .mtx file in it",
    # The third line starts with the matrix's type, such as RUA.
    rb"[^%\n][^\n]*\n[ \d\r]+\n[rcpiq][suhzr][ae] +\d": (
        f"a Harwell-Boeing or Rutherford-Boeing file. Read it with scipy.io.hb_read, {_THEN}"
    ),
}


def refuse(data: bytes) -> None:
    """Raise a ``ValueError`` that names the format and its reader, if it is one of these."""
    for sign, advice in _SIGNS.items():
        if re.match(sign, data[:1024], re.DOTALL | re.IGNORECASE):
            raise ValueError(f"it is {advice}")
