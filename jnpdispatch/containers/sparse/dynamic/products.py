"""The kernels behind products. Their operands have one dtype, and batches broadcast."""

import functools
from collections.abc import Sequence
from typing import Any

from ..kernels import forms, listings, products
from ..kernels.moves import mapped
from ..kernels.primitives import contract
from .slots import Slots, kernel


@kernel()
def multiply(slots: Slots, values: Any, x: Any) -> Any:
    """``A @ x``, for a matrix ``x``."""

    def one(values: Any, x: Any, *listing: Any) -> Any:
        return products.multiply_listed(slots.shape, listing, values, x)

    return mapped(one, values, x, *slots.listing)


@kernel()
def sampled(slots: Slots, y: Any, x: Any) -> Any:
    """The values of ``y @ x.mT`` on a pattern."""
    form = forms.Listed(slots.shape, slots.capacity)

    def one(y: Any, x: Any, *listing: Any) -> Any:
        return contract(form, forms.VALUES, x[None], y[None], *listing)[..., 0]

    return mapped(one, y, x, *slots.listing)


@kernel("capacity")
def product_slots(a: Slots, b: Slots, capacity: int) -> Slots:
    """Those of ``A @ B``, for two in row-major order. They may not fit."""
    find = functools.partial(
        listings.find, listings.ProductPattern((*a.shape, b.shape[1]), capacity)
    )
    rows, columns, count = mapped(find, *a.listing, *b.listing, results=3)
    return Slots(rows, columns, count, (a.shape[0], b.shape[1]))


@kernel()
def product_values(patterns: Sequence[Slots], left: Any, right: Any) -> Any:
    a, b, c = patterns
    form = forms.ListedPair((*a.shape, b.shape[1]), (a.capacity, b.capacity, c.capacity))

    def one(left: Any, right: Any, *indices: Any) -> Any:
        return contract(form, forms.PRODUCT, left[..., None], right[..., None], *indices)[..., 0]

    return mapped(one, left, right, *a.listing, *b.listing, *c.listing)
