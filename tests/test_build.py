"""The wheel's tag. ``.ci/run`` builds and installs the wheel itself."""

import pytest
from packaging import tags

import hatch_build


@pytest.mark.parametrize(
    ("supported", "wanted"),
    [
        (list(tags.mac_platforms((14, 5), "arm64")), "macosx_14_0_arm64"),
        (["manylinux_2_36_x86_64", "manylinux2014_x86_64", "linux_x86_64"], "linux_x86_64"),
    ],
)
def test_pip_takes_the_tag(supported, wanted):
    assert hatch_build.wheel_platform(supported) == wanted
