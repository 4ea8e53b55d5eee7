"""What each sweep leaves out is pinned, with the reasons, in ``data/left_out.toml``."""

import tomllib
from pathlib import Path

import jax
import scipy

GROUPS = tomllib.loads((Path(__file__).parent / "data/left_out.toml").read_text())
IS_OLDEST = {
    "jax": jax.__version__.startswith("0.10."),
    "scipy": scipy.__version__.startswith("1.15."),
}


def pinned(sweep, variant=None):
    """A group may hold for some ``variants``, or a library's ``oldest`` or ``later`` versions."""
    return {
        name
        for group in GROUPS[sweep]
        if variant in group.get("variants", [variant])
        and IS_OLDEST.get(group.get("oldest"), True)
        and not IS_OLDEST.get(group.get("later"), False)
        for name in group["names"]
    }


def assert_left_out(sweep, left_out, tried, variant=None):
    """Of those that were tried, exactly the pinned ones were left out."""
    found, expected = set(left_out), pinned(sweep, variant) & set(tried)
    assert found == expected, f"{sweep}: new {found - expected}, no longer {expected - found}"
