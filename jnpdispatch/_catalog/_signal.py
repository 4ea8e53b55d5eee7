"""Differences, convolutions and interpolation."""

from ._model import Family, Output, entries

ENTRIES = {
    **entries(Family.SIGNAL, "data data", "convolve correlate"),
    **entries(Family.SIGNAL, "data prepend:data append:data", "diff"),
    **entries(Family.SIGNAL, "data to_end:data to_begin:data", "ediff1d"),
    **entries(Family.SIGNAL, "data varargs:data[]", "gradient", Output.VARIES),
    **entries(Family.SIGNAL, "data data data left:data right:data period:data", "interp"),
}
