import jax
import pytest
from jax.sharding import AxisType


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    return jax.make_mesh((4,), ("x",), axis_types=(request.param,))


@pytest.fixture
def in_the_mesh(mesh):
    """JAX's eager derivatives need that for an explicit one."""
    with jax.set_mesh(mesh):
        yield
