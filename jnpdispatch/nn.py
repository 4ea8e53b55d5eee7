"""The mirror of ``jax.nn``."""

import jax.nn as _source

from jnpdispatch import extend as _extend

_extend.mirror(_source, globals())
