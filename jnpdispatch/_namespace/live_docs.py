"""Keeping each docstring's section on registered types in step with the table."""

import inspect

from .._catalog import Family
from .._dispatch import table
from .._dispatch.function import Function, function_behind
from .._dispatch.table import Kind, Target, TypeRef, type_name
from .docstrings import rewrite
from .support import lineage_of, support

_WITHOUT_NOTE = {
    "keeps structure": "has its own handler.",
    "densifies": "is made dense, under the densify policy.",
    "refuses": "is refused.",
}


class _Page:
    def __init__(self, function: Function, text: str) -> None:
        self.function = function
        self.text = text
        self.targets = function.targets
        self.lines: dict[TypeRef, str] = {}

    def update(self, lineages: list[tuple[Kind, ...]]) -> None:
        entry, snapshot = self.function.entry, table.current
        if entry.operands or entry.family is Family.UNCLASSIFIED:
            for lineage in lineages:
                level, rules = support(snapshot, lineage, self.function)
                notes = [rule.note for rule in rules if rule.note]
                if level != "keeps structure" or not notes:
                    notes.insert(0, _WITHOUT_NOTE[level])
                for rule in rules:
                    for name, meaning in rule.parameters.items():
                        notes.append(f"Extra parameter ``{name}``: {meaning}")
                ref = lineage[0].ref
                self.lines[ref] = f"- ``{type_name(ref)}``: {' '.join(notes)}\n"
        section = "\n\n.. rubric:: Registered types\n\n" + "".join(self.lines.values())
        self.function.public.__doc__ = self.text + (section if self.lines else "")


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
            page.lines.clear()
        if not targets or any(target in page.targets for target in targets):
            page.update(lineages)


table.listeners.append(_refresh)
