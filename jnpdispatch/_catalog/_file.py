"""Reading and writing files."""

from ._model import Family, Output, entries

ENTRIES = {
    **entries(Family.FILE, "_ data", "save", Output.OBJECT),
    **entries(Family.FILE, "_ data[] kwds:data", "savez", Output.OBJECT),
    **entries(Family.FILE, "", "load", Output.OBJECT),
    **entries(Family.FILE, "", "fromfile"),
}
