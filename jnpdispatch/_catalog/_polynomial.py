"""Functions of polynomial coefficients."""

from ._model import Family, Output, entries

ENTRIES = {
    **entries(Family.POLYNOMIAL, "data", "poly polyder roots"),
    **entries(Family.POLYNOMIAL, "data k:data", "polyint"),
    **entries(Family.POLYNOMIAL, "data data", "polyadd polysub polymul polyval"),
    **entries(Family.POLYNOMIAL, "data data", "polydiv", Output.ARRAYS),
    **entries(Family.POLYNOMIAL, "data data w:data", "polyfit", Output.VARIES),
}
