"""What JAX and the dispatch table need to know of our subclasses of SciPy's classes.

The leaf is that of the ``SparseArray``, so a matrix and its gradient have one class.
"""

import functools
import io
import zipfile
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jnpdispatch import extend
from jnpdispatch.containers.sparse import pytree as of_arrays
from jnpdispatch.containers.sparse.array import SparseArray, staying_concrete, to_coo
from jnpdispatch.containers.sparse.interop.foreign import BCOO, BCSR, SCIPY
from jnpdispatch.containers.sparse.pattern import Pattern

from ._base import CLASSES, Held, Spelled, in_order_of, spell
from ._convert import Kind, kind_of
from ._order import Order


class _AnyOrder:
    """That of a program which version 0.4 exported. It sees every matrix as canonical."""

    is_canonical = False

    def __eq__(self, other: object) -> bool:
        return True

    def __hash__(self) -> int:
        return 0


class Static(NamedTuple):
    pattern: Pattern
    blocksize: tuple[int, int]
    order: Order | _AnyOrder | None


def _flatten(x: Spelled) -> tuple[Sequence[object], Static]:
    array, blocksize, order, *_ = x._current()
    leaves, pattern = of_arrays.flatten(array)
    return leaves, Static(pattern, blocksize, None if not order or order.is_canonical else order)


def _restore(blank: Spelled, static: Static, leaves: Sequence[object]) -> None:
    array, order = object.__new__(SparseArray), static.order
    of_arrays.restore(array, static.pattern, leaves)
    if isinstance(order, Order):
        order = order.after_transform
    elif not extend.is_placeholder(leaves[0]):
        order = None
    blank._held = Held(array, static.blocksize, order)  # type: ignore[arg-type]


def _to_bytes(static: Static) -> bytes:
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("pattern"), of_arrays.pattern_to_bytes(static.pattern))
        archive.writestr(zipfile.ZipInfo("blocksize"), "{} {}".format(*static.blocksize))
        if isinstance(static.order, Order):
            archive.writestr(zipfile.ZipInfo("order"), static.order.to_bytes())
    return stream.getvalue()


def _from_bytes(kind: Kind, data: bytes) -> Static:
    archive = zipfile.ZipFile(io.BytesIO(data))
    if "pattern" not in (names := archive.namelist()):
        return Static(of_arrays.pattern_from_bytes(data), kind.blocksize, _AnyOrder())
    pattern = of_arrays.pattern_from_bytes(archive.read("pattern"))
    rows, columns = map(int, archive.read("blocksize").split())
    order = Order.from_bytes(kind, pattern, archive.read("order")) if "order" in names else None
    return Static(pattern, (rows, columns), order)


def register(cls: type[Spelled]) -> None:
    extend.pytree(
        cls,
        flatten=_flatten,
        restore=_restore,
        key=lambda _: jax.tree_util.GetAttrKey("values"),
        meaning=lambda static: static.pattern.digest,
        to_bytes=_to_bytes,
        from_bytes=functools.partial(_from_bytes, cls._kind),
        rank=lambda static: of_arrays.rank(static.pattern),
        migration=of_arrays.migration(lambda static: static.pattern),
    )


@functools.cache
def open_older_exports(kind: Kind) -> None:
    """A program that version 0.4 exported names a class for each block size."""
    cls = CLASSES[kind.name]

    def restored(aux_data: Any, children: Sequence[object]) -> Spelled:
        _restore(blank := cls.__new__(cls), aux_data, children)
        return blank

    jax.export.register_pytree_node_serialization(
        type(cls.__name__, (), {}),
        serialized_name=f"{cls.__module__}.{cls.__name__}{list(kind.blocksize)}",
        serialize_auxdata=_to_bytes,
        deserialize_auxdata=functools.partial(_from_bytes, kind),
        from_children=restored,
    )


extend.container(
    Spelled,
    materialize=Spelled._plain,
    to_coo=lambda x: to_coo(x._plain()),
    outranks=[SparseArray, BCOO, BCSR, *SCIPY],
)


@extend.rule(Spelled, extend.ANY, via=SparseArray)
def _in_kind(call: extend.Call) -> object:
    """The functions of ``np`` keep their own meanings, and a sparse result keeps the class."""
    if call.family is extend.FILE:  # converting it first would round NumPy's doubles
        return NotImplemented
    first = next(x for x in call.operands if isinstance(x, Spelled))
    with staying_concrete(call.args, call.kwargs):
        return in_order_of(first, spell(call.map(Spelled._plain), kind_of(first)))
