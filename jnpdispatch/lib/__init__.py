"""The parts of ``numpy.lib`` that views make possible."""

from . import stride_tricks

__all__ = ["stride_tricks"]
