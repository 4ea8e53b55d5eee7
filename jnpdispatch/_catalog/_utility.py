"""Functions that take no arrays."""

from ._model import Family, Output, entries

ENTRIES = {
    **entries(
        Family.UTILITY,
        "",
        """
        broadcast_shapes frompyfunc vectorize get_printoptions set_printoptions printoptions
        isdtype issubdtype promote_types
        """,
        Output.OBJECT,
    ),
}
