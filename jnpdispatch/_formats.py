"""``tocsr``, ``tocsc`` and ``tocoo`` of our sparse types, whose results are of a higher layer."""

from .containers.sparse import spellings


def _as_format(x: object, format: str) -> object:
    from .scipy import sparse  # on first use, since SciPy's is slow to import

    return getattr(sparse, f"{format}_array")(x)


spellings.converters.append(_as_format)
