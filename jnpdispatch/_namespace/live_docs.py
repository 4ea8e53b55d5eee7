"""Keeping each docstring's section on registered types in step with the table."""

import functools
import inspect
import textwrap

from .._catalog import Family
from .._dispatch import table
from .._dispatch.function import Function, function_behind
from .._dispatch.table import Kind, Target, TypeRef, type_name
from .docstrings import rewrite
from .support import is_lifting_tried, lineage_of, support

_WIDTH = 80
_OTHERS = "Any other type is lifted, converted or refused: ``np.explain`` says which."


def _note(lineage: tuple[Kind, ...], function: Function) -> str:
    """What a type does with a function. It is empty if the type is only lifted or converted."""
    level, rules = support(table.current, lineage, function)
    if not rules:
        is_refused = level == "refuses" and not is_lifting_tried(lineage, function)
        return "is refused." if is_refused else ""
    rules = [rule for rule in rules if rule.via is None]
    notes = [rule.note for rule in rules if rule.note]
    if level == "refuses":
        notes.insert(0, "is refused.")
    elif rules and not notes:
        notes.append("has its own handler.")
    for rule in rules:
        notes += [f"Extra parameter ``{name}``: {text}" for name, text in rule.parameters.items()]
    return " ".join(notes)


@functools.lru_cache(1024)
def _item(text: str) -> str:
    return textwrap.fill(text, _WIDTH, initial_indent="  - ", subsequent_indent="    ")


class _Page:
    def __init__(self, function: Function, text: str) -> None:
        self.function = function
        self.text = text
        self.targets = function.targets
        self.notes: dict[TypeRef, str] = {}

    def update(self, lineages: list[tuple[Kind, ...]]) -> None:
        entry = self.function.entry
        if entry.operands or entry.family is Family.UNCLASSIFIED:
            self.notes |= {lineage[0].ref: _note(lineage, self.function) for lineage in lineages}
        self.function.public.__doc__ = self.text + (self._section() if self.notes else "")

    def _section(self) -> str:
        """Types that do the same share an item."""
        names: dict[str, list[str]] = {}
        for ref, note in self.notes.items():
            if note:
                names.setdefault(note, []).append(f"``{type_name(ref)}``")
        items = [f"{', '.join(some)}: {note}" for note, some in names.items()]
        return "\n".join(["\n\nRegistered types:", *map(_item, [*items, _OTHERS]), ""])


_pages: dict[Function, _Page] = {}


def _lineages(ref: TypeRef | None) -> list[tuple[Kind, ...]]:
    """Those of a type and its subclasses, or of every type."""
    snapshot = table.current
    lineages = [lineage_of(snapshot, kind) for kind in snapshot.kinds.values()]
    return [
        lineage
        for lineage in lineages
        if ref is None or any(table.same_type(ref, kind.ref) for kind in lineage)
    ]


def write(function: Function) -> None:
    """Give a function its docstring, and keep that up to date from now on."""
    with table.lock:
        if function not in _pages:
            doc, public = getattr(function.original, "__doc__", None), function.public
            if function.source is None:
                text = inspect.cleandoc(doc) if isinstance(doc, str) else ""
            else:
                text = rewrite(doc, function.source, public.__module__, public.__qualname__)
            _pages[function] = _Page(function, text)
            _pages[function].update(_lineages(None))


def document(public: object) -> None:
    """Write the docstrings of a mirrored function and of its methods. Other values are ignored."""
    if function := function_behind(public):
        for found in function, *map(function_behind, vars(public).values()):
            if found:
                write(found)


def _refresh(ref: TypeRef | None, targets: tuple[Target, ...]) -> None:
    lineages = _lineages(ref) if _pages else []
    for page in _pages.values():
        if not targets:
            page.notes.clear()
        if not targets or any(target in page.targets for target in targets):
            page.update(lineages)


table.listeners.append(_refresh)
