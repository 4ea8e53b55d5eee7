"""The built-in containers. Each uses only ``jnpdispatch.extend``, and none imports another."""
