"""Sorting, searching and set operations."""

from ._model import Family, Output, entries

ENTRIES = {
    **entries(
        Family.ORDERING, "data", "sort argsort sort_complex partition argpartition unique_values"
    ),
    **entries(Family.ORDERING, "data[]", "lexsort"),
    **entries(Family.ORDERING, "data", "unique", Output.VARIES),
    **entries(
        Family.ORDERING, "data", "unique_all unique_counts unique_inverse top_k", Output.ARRAYS
    ),
    **entries(Family.ORDERING, "data data sorter:index", "searchsorted"),
    **entries(Family.ORDERING, "data data", "digitize isin setdiff1d setxor1d union1d"),
    **entries(Family.ORDERING, "data data", "intersect1d", Output.VARIES),
}
