import jax
import pytest


@pytest.fixture(autouse=True)
def _double_precision():
    """SciPy, the oracle here, computes in it."""
    before = jax.config.read("jax_enable_x64")
    jax.config.update("jax_enable_x64", True)  # a context would not reach the callbacks' threads
    yield
    jax.config.update("jax_enable_x64", before)
