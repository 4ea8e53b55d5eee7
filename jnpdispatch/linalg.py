"""The mirror of ``jax.numpy.linalg``."""

from ._namespace.mirrored import np as _np
from ._namespace.modules import export as _export

_export(_np.linalg, globals())
