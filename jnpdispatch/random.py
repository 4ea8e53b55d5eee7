"""The mirror of ``jax.random``. A nested shape gives a BlockArray."""

import jax.random as _source

from jnpdispatch import extend as _extend

_extend.mirror(_source, globals())
