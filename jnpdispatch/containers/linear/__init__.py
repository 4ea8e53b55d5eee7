"""Linear maps: matrices that are known by their products."""

from . import foreign, of_scico, rules
from .conversion import aslinear
from .map import LinearMap

__all__ = ["LinearMap", "aslinear"]
