"""``np.save``, ``np.savez`` and ``np.load`` for containers."""

from typing import Any, Self

import numpy

from .._dispatch.call import Call
from .._dispatch.register import claim, default
from .._dispatch.table import is_container
from . import archive

_NOTE = "is saved whole, if its type is serializable."


class Archive(dict[str, Any]):
    """What ``np.savez`` saved, by name. It can be used as NumPy's ``NpzFile`` is."""

    @property
    def files(self) -> list[str]:
        return list(self)

    def close(self) -> None:
        """Nothing to release: the file was read whole and closed."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _savable(value: Any) -> Any:
    if isinstance(value, list | tuple) and any(map(is_container, value)):
        raise TypeError("A list of containers cannot be saved. Use np.blockarray or np.savez.")
    return value if is_container(value) else numpy.asarray(value)


@default("save", note=_NOTE)
def save(call: Call) -> None:
    archive.write(call.options.file, ".npy", _savable(call.get("arr")))


@default("savez", note=_NOTE)
def savez(call: Call) -> None:
    named = {k: v for k, v in call.kwargs.items() if k not in ("file", "allow_pickle")}
    for i, value in enumerate(call.args[1:]):
        if named.setdefault(f"arr_{i}", value) is not value:
            raise ValueError(f"np.savez cannot use an unnamed array and the keyword arr_{i}.")
    archive.write(call.options.file, ".npz", {k: _savable(v) for k, v in named.items()})


@claim("load", parameter="file", when=archive.is_ours)
def load(call: Call) -> Any:
    content = archive.read(call.options.file)
    return Archive(content) if isinstance(content, dict) else content
