"""Plain operands that cannot meet a container, whatever the function."""

from . import table
from .call import Call


def is_namesake(stranger: type, container: type) -> bool:
    """Whether a plain class has a container's name, as SCICO's ``BlockArray`` has."""
    return table.kind_of(stranger) is None and any(
        table.type_name(kind.ref) == stranger.__name__ for kind in table.current.lineage(container)
    )


def check_namesakes(call: Call) -> None:
    types = dict.fromkeys(map(type, call.operands))
    for container in filter(table.kind_of, types):
        for stranger in types:
            if is_namesake(stranger, container):
                ours, theirs = (f"{c.__module__}.{c.__name__}" for c in (container, stranger))
                raise call.error(f"a {theirs} is not a {ours}. Convert it with {ours}(x).")
