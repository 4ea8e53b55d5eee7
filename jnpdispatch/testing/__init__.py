"""Assertions for all containers, and a conformance kit for authors of new ones."""

from ._assertions import assert_allclose, assert_array_equal
from ._conformance import CHECKS, Report, check_container

__all__ = ["CHECKS", "Report", "assert_allclose", "assert_array_equal", "check_container"]
