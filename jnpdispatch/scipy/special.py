"""The mirror of ``jax.scipy.special``."""

import jax.scipy.special as _source

from jnpdispatch import extend as _extend

_extend.mirror(_source, globals())
