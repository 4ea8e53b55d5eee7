"""The mirror of ``jax.numpy.fft``."""

from ._namespace import mirrored as _mirrored

_mirrored.export(_mirrored.np.fft, globals())
