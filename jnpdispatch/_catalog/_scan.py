"""Functions that accumulate along an axis."""

from ._model import Family, entries

ENTRIES = {
    **entries(
        Family.SCAN, "data", "cumsum cumprod nancumsum nancumprod cumulative_sum cumulative_prod"
    ),
    **entries(Family.SCAN, "data discont:data period:data", "unwrap"),
}
