"""Functions that change how an array is held."""

from ._model import Family, entries

ENTRIES = {
    **entries(Family.CONVERSION, "data[]", "array asarray"),
    **entries(Family.CONVERSION, "data", "copy from_dlpack packbits unpackbits"),
}
