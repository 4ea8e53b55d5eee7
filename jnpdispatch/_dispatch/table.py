"""Everything that is registered, held as one snapshot that a registration replaces whole.

Caches live on the snapshot, so no thread can read one that is older than its table.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

from .._catalog import Family, Trait

LAYERS = ("storage", "lazy", "wrapper", "collection")  # innermost first

TypeRef = type | str  # a class, or the dotted name of one that may not be imported yet
Target = str | Trait | Family | None  # a function's name, a group of them, or None for all
Handler = Callable[..., Any]

_MOST_PLAIN_TYPES = 4096  # programs that make classes in a loop must not leak them here
_MOST_MEMOS = 4096


class Dense:
    """In a signature, stands for any operand that is not a container.

    That is a JAX or NumPy array, a tracer, or a scalar.

    Examples:
      >>> @extend.container(materialize=lambda x: np.ones(x.shape))
      ... class Ones(extend.Operators):
      ...     shape, dtype = (3,), np.dtype("float32")
      >>> @np.dot.register(Ones, extend.Dense)
      ... def add_up(ones, x):
      ...     return np.sum(x)
      >>> print(np.dot(Ones(), np.arange(3.0)))
      3.0
    """

    __module__ = "jnpdispatch.extend"


class Kind(NamedTuple):
    """The declaration of a container type."""

    ref: TypeRef
    layer: str
    materialize: Handler | None
    to_dense: Handler | None
    to_coo: Handler | None
    from_coo: Handler | None
    outranks: tuple[TypeRef, ...]
    remedy: str
    warns: bool  # when it is made dense implicitly
    outranks_any: bool
    alternatives: tuple[tuple[str, str], ...]  # by a function's name, a call that densifies nothing


class Rule(NamedTuple):
    handler: Handler
    note: str = ""
    parameters: Mapping[str, str] = {}
    support: str = "keeps structure"
    via: TypeRef | None = None  # what the rule converts to, if that is all that it does
    needs: str | None = None  # for a default, the function that a type must have a handler for
    explain: Handler | None = None  # takes the call, and says what the rule would do with it


class Signature(NamedTuple):
    types: tuple[TypeRef, ...]
    repeats_last: bool


class Claim(NamedTuple):
    target: Target
    parameter: str
    when: Callable[[Any], bool]
    handler: Handler


class Codec(NamedTuple):
    name: str
    ref: TypeRef
    to_state: Handler
    from_state: Handler
    errors: tuple[type[Exception], ...]
    when: Callable[[Any], bool] | None


class Lifting(NamedTuple):
    """The step of dispatch that ``_lift.fallback`` supplies, which has each field's meaning."""

    applies: Callable[[Any, Kind], bool]
    run: Handler
    explain: Handler
    needs: Callable[[Any, str], list[list[str]] | None]


def find_class(ref: TypeRef) -> type | None:
    """The class behind a reference, or None while its module is not imported."""
    if not isinstance(ref, str):
        return ref
    parts = ref.split(".")
    for split in range(len(parts) - 1, 0, -1):
        found: Any = sys.modules.get(".".join(parts[:split]))
        for part in parts[split:]:
            # Not getattr: a package with lazy attributes would import them.
            found = getattr(found, "__dict__", {}).get(part)
        if isinstance(found, type):
            return found
    return None


def same_type(a: TypeRef, b: TypeRef) -> bool:
    return (find_class(a) or a) == (find_class(b) or b)


def type_name(ref: TypeRef) -> str:
    return ref.rpartition(".")[2] if isinstance(ref, str) else ref.__name__


class Snapshot:
    def __init__(self, parent: Snapshot | None = None) -> None:
        self.kinds: dict[TypeRef, Kind] = dict(parent.kinds) if parent else {}
        self.rules: dict[tuple[TypeRef, Target], Rule] = dict(parent.rules) if parent else {}
        self.defaults: dict[Target, Rule] = dict(parent.defaults) if parent else {}
        self.signatures: dict[str, dict[Signature, Rule]] = (
            dict(parent.signatures) if parent else {}
        )
        self.claims: tuple[Claim, ...] = parent.claims if parent else ()
        self.codecs: dict[str, Codec] = dict(parent.codecs) if parent else {}
        self.routes: dict[str, Handler] = dict(parent.routes) if parent else {}
        self.plans: dict[Any, Any] = {}
        self.lineages: dict[type, tuple[Kind, ...]] = {}
        self.memo: dict[Hashable, Any] = {}

    def remember(self, key: Hashable, finding: object) -> None:
        """Put a small finding in ``memo``, where it stays at most until the next registration."""
        if len(self.memo) >= _MOST_MEMOS:
            self.memo.clear()
        self.memo[key] = finding

    def lineage(self, cls: type) -> tuple[Kind, ...]:
        """The declarations of a class and of its parents, nearest first."""
        found = self.lineages.get(cls)
        if found is None:
            declared = {find_class(ref): kind for ref, kind in self.kinds.items()}
            found = tuple(declared[parent] for parent in cls.__mro__ if parent in declared)
            if found:
                self.lineages[cls] = found
        return found


current = Snapshot()
lock = threading.RLock()
lifting: Lifting | None = None  # set once, while the package is imported
# Types seen so far that are neither containers nor sequences. Mirrored functions test this inline.
plain_types: set[type] = set()
# Called with the type and the targets that changed, or with None and () when anything may have.
listeners: list[Callable[[TypeRef | None, tuple[Target, ...]], None]] = []


def kind_of(cls: type) -> Kind | None:
    """The declaration that instances of a class dispatch as, if they are containers."""
    if cls in plain_types or cls is list or cls is tuple:
        return None
    lineage = current.lineages.get(cls)
    if lineage is None:
        with lock:
            lineage = current.lineage(cls)
            if not lineage and not issubclass(cls, list | tuple):
                if len(plain_types) >= _MOST_PLAIN_TYPES:
                    plain_types.clear()
                plain_types.add(cls)
    return lineage[0] if lineage else None


def is_container(value: object) -> bool:
    """Whether a value is an instance of a registered type.

    Args:
      value: anything.

    Returns:
      True for a container. It is False for a list or a pytree that holds one.

    Examples:
      >>> extend.is_container(np.sparse.eye(2)), extend.is_container(np.eye(2))
      (True, False)
    """
    return kind_of(type(value)) is not None


def holds_container(values: Any) -> bool:
    """Whether a container is among the values, at any depth of lists and tuples."""
    if plain_types.issuperset(map(type, values)):
        return False
    return any(
        is_container(value) or (isinstance(value, list | tuple) and holds_container(value))
        for value in values
    )


def _install(snapshot: Snapshot, ref: TypeRef | None, targets: tuple[Target, ...]) -> None:
    global current
    current = snapshot
    plain_types.clear()
    for listener in listeners:
        listener(ref, targets)


@contextlib.contextmanager
def editing(ref: TypeRef | None = None, targets: tuple[Target, ...] = ()) -> Iterator[Snapshot]:
    """Yield a copy of the table, which becomes the table unless the block raises."""
    with lock:
        draft = Snapshot(current)
        yield draft
        draft.lineages.clear()
        _install(draft, ref, targets)


@contextlib.contextmanager
def scope() -> Iterator[None]:
    """Undo, on leaving a ``with`` block, every registration that any thread made during it.

    Returns:
      A context manager.

    Examples:
      >>> class Tape: ...
      >>> with extend.scope():
      ...     _ = extend.container(Tape)
      ...     print(extend.is_container(Tape()))
      True
      >>> extend.is_container(Tape())
      False
    """
    before = current
    try:
        yield
    finally:
        with lock:
            _install(Snapshot(before), None, ())
