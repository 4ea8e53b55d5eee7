"""Turning a container into a JSON tree and a list of arrays, and back."""

from collections.abc import Callable
from typing import Any

import jax
import numpy

from .._dispatch import table
from .._dispatch.register import declared
from .._errors import DispatchError, FileFormatError, RegistrationError
from .._narrowing import check_fits, fits

MOST_DEPTH = 100


def serializable(
    cls: table.TypeRef,
    /,
    name: str,
    *,
    to_state: Callable[[Any], Any],
    from_state: Callable[[Any], Any],
    errors: tuple[type[Exception], ...] = (ValueError,),
    when: Callable[[Any], bool] | None = None,
) -> None:
    """Let ``np.save``, ``np.savez`` and ``np.load`` handle a container type.

    Args:
      cls: the type, or its dotted name.
      name: what files call the type. Keep it stable, and start it with your package's name.
      to_state: returns an instance's state, made of arrays, containers, numbers, strings and
        ``None``, in lists and in dicts with string keys.
      from_state: rebuilds an instance. Arrays arrive as NumPy arrays, and tuples as lists.
        Files are untrusted, so raise ``ValueError`` for a state that makes no sense.
      errors: the exceptions by which ``from_state`` refuses a state. They become
        ``FileFormatError``, and any other is raised as it is.
      when: makes this a further name of the type, for the instances that pass the test. An older
        release then refuses a new kind of state by name, and still reads the rest.

    Raises:
      RegistrationError: if the name is taken, or the type has one already.

    Examples:
      >>> @extend.container(materialize=lambda x: np.ones(x.shape))
      ... class Ones(extend.Operators):
      ...     shape, dtype = (3,), np.dtype("float32")
      >>> extend.serializable(Ones, "mine.Ones", to_state=lambda x: [], from_state=lambda _: Ones())
      >>> np.save("ones", Ones())
      >>> type(np.load("ones.npy")).__name__
      'Ones'
    """
    with table.editing(cls, ("save", "savez")) as draft:
        key = declared(draft, cls)
        for codec in draft.codecs.values():
            if codec.name == name or (codec.ref == key and codec.when is when is None):
                raise RegistrationError(
                    f"{table.type_name(codec.ref)} is already saved under the name {codec.name!r}."
                )
        draft.codecs[name] = table.Codec(name, key, to_state, from_state, errors, when)


def _codec_for(value: Any) -> table.Codec:
    snapshot = table.current
    for kind in snapshot.lineage(type(value)):
        for codec in sorted(snapshot.codecs.values(), key=lambda codec: codec.when is None):
            if codec.ref == kind.ref and (codec.when is None or codec.when(value)):
                return codec
    raise DispatchError(
        f"np.save({type(value).__name__}): this type cannot be saved. Register it with "
        "extend.serializable, or save np.to_dense(x)."
    )


def encode(value: Any, arrays: list[numpy.ndarray], depth: int = 0) -> Any:
    if depth > MOST_DEPTH:
        raise ValueError("np.save: the containers are nested too deeply to be read back.")
    if table.is_container(value):
        codec = _codec_for(value)
        return {"type": codec.name, "state": encode(codec.to_state(value), arrays, depth + 1)}
    if isinstance(value, jax.Array | numpy.ndarray | numpy.generic):
        arrays.append(numpy.asarray(value))
        if arrays[-1].dtype.hasobject:
            raise ValueError(
                "np.save: an array of Python objects cannot be saved beside containers."
            )
        return {"array": len(arrays) - 1}
    if isinstance(value, list | tuple):
        return [encode(item, arrays, depth + 1) for item in value]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {"dict": {key: encode(item, arrays, depth + 1) for key, item in value.items()}}
    if value is None or isinstance(value, int | float | str):
        return value
    raise TypeError(f"np.save: a container's state cannot hold a {type(value).__name__}.")


def decode(node: Any, arrays: dict[int, numpy.ndarray], depth: int = 0) -> Any:
    if depth > MOST_DEPTH:
        raise FileFormatError(f"it is nested more than {MOST_DEPTH} levels deep")
    match node:
        case list():
            return [decode(item, arrays, depth + 1) for item in node]
        case {"array": int(number)} if number in arrays:
            return arrays.pop(number)  # once each, so a small file cannot fill the memory
        case {"dict": dict(items)}:
            return {key: decode(item, arrays, depth + 1) for key, item in items.items()}
        case {"type": str(name), "state": state}:
            return _rebuild(name, decode(state, arrays, depth + 1))
        case dict():
            raise FileFormatError("its manifest is corrupt")
    return node


def _rebuild(name: str, state: object) -> object:
    codec = table.current.codecs.get(name)
    if codec is None:
        raise FileFormatError(
            f"it holds a {name!r}, which is not registered. Import the package that defines it, "
            "or upgrade jnpdispatch"
        )
    try:
        value = codec.from_state(state)
    except codec.errors as error:
        raise FileFormatError(f"its {name} is corrupt ({type(error).__name__}: {error})") from error
    for wide in (array for array in _arrays_in(state) if not fits(array)):
        # It may be kept on the host, as a sparse array's coordinates are.
        if not any(numpy.array_equal(wide, kept) for kept in _arrays_in(codec.to_state(value))):
            check_fits(wide, f"np.load: the values of a saved {name}")
    return value


def _arrays_in(state: object) -> list[numpy.ndarray]:
    leaves = jax.tree.leaves(state, is_leaf=table.is_container)
    return [leaf for leaf in leaves if isinstance(leaf, numpy.ndarray)]
