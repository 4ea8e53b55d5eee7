"""Functions that read or write elements by index or mask, or produce indices."""

from ._model import Family, Output, entries

ENTRIES = {
    **entries(Family.INDEXING, "data index fill_value:data", "take take_along_axis"),
    **entries(Family.INDEXING, "mask data fill_value:data", "compress extract"),
    **entries(Family.INDEXING, "index data[]", "choose"),
    **entries(Family.INDEXING, "data index data", "put put_along_axis"),
    **entries(Family.INDEXING, "data mask data", "place"),
    **entries(Family.INDEXING, "data data", "fill_diagonal"),
    **entries(Family.INDEXING, "data mask[]", "piecewise"),
    **entries(Family.INDEXING, "data", "nonzero", Output.ARRAYS),
    **entries(Family.INDEXING, "data", "argwhere flatnonzero"),
    **entries(Family.INDEXING, "index[]", "ravel_multi_index"),
    **entries(Family.INDEXING, "index[]", "ix_", Output.ARRAYS),
    **entries(Family.INDEXING, "index", "unravel_index", Output.ARRAYS),
    **entries(Family.INDEXING, "data index[]", "getitem"),
    **entries(Family.INDEXING, "data index[] values:data", "update_at"),
}
