"""Choosing the device, and skipping the tests that need what it lacks."""

import importlib.util
import os

import jax
import pytest

MARKERS = {
    "devices(n)": "needs this many devices",
    "extra(module)": "needs a package that may be missing",
    "cpu_kernels": "needs the native kernels, and so the CPU",
}


def lacking(item):
    """What a test needs and this run does not have. CI expects all, so nothing skips there."""
    from tests.helpers import HAS_NATIVE  # it starts XLA, which must wait for the flags

    if item.get_closest_marker("cpu_kernels") and not HAS_NATIVE:
        return "the native kernels"
    if os.environ.get("JNPDISPATCH_EXPECT_ALL") == "1":
        return None
    for mark in item.iter_markers("devices"):
        if jax.device_count() < mark.args[0]:
            return f"{mark.args[0]} devices"
    missing = (x.args[0] for x in item.iter_markers("extra"))
    return next((name for name in missing if not importlib.util.find_spec(name)), None)


def skip_if_lacking(item):
    if what := lacking(item):
        pytest.skip(f"needs {what}")
