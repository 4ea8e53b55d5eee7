"""Functions that give one answer about whole arrays."""

from ._model import Family, Output, entries

ENTRIES = {
    **entries(
        Family.QUERY,
        "data",
        """
        shape ndim size iscomplexobj isrealobj isscalar iterable can_cast array_repr array_str
        """,
        Output.OBJECT,
    ),
    **entries(Family.QUERY, "data[]", "result_type", Output.OBJECT),
    **entries(Family.QUERY, "data data[]", "einsum_path", Output.OBJECT),
    **entries(Family.QUERY, "data data", "array_equal array_equiv"),
}
