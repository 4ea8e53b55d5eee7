"""Strided views and sliding windows, which store nothing."""

from jnpdispatch._namespace.functions import own_function as _own_function
from jnpdispatch.containers.view import tricks as _tricks

as_strided = _own_function("lib.stride_tricks.as_strided")(_tricks.as_strided)
sliding_window_view = _own_function("lib.stride_tricks.sliding_window_view")(
    _tricks.sliding_window_view
)

__all__ = ["as_strided", "sliding_window_view"]
