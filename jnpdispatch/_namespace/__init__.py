"""Building mirror modules. ``mirrored`` is the one for ``jax.numpy``."""
