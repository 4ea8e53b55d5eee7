"""The mirror of ``jax.numpy.linalg``."""

from ._namespace import mirrored as _mirrored

_mirrored.export(_mirrored.np.linalg, globals())
