"""Functions that collapse axes."""

from ._model import Family, Output, entries

ENTRIES = {
    **entries(
        Family.REDUCTION,
        "data initial:data where:mask",
        "sum prod max=amax min=amin nansum nanprod nanmax nanmin",
    ),
    **entries(Family.REDUCTION, "data initial:data where:mask", "minmax", Output.ARRAYS),
    **entries(Family.REDUCTION, "data where:mask", "all any mean nanmean"),
    **entries(Family.REDUCTION, "data where:mask mean:data", "var std nanvar nanstd"),
    **entries(
        Family.REDUCTION,
        "data",
        """
        argmax argmin nanargmax nanargmin count_nonzero ptp median nanmedian trace linalg.trace
        linalg.norm linalg.vector_norm linalg.matrix_norm
        """,
    ),
    **entries(
        Family.REDUCTION, "data index weights:data", "percentile quantile nanpercentile nanquantile"
    ),
    **entries(Family.REDUCTION, "data weights:data", "average", Output.VARIES),
    **entries(Family.REDUCTION, "data data rtol:data atol:data", "allclose"),
    **entries(Family.REDUCTION, "data x:data dx:data", "trapezoid"),
    **entries(Family.REDUCTION, "_ _ data", "apply_along_axis"),
    **entries(Family.REDUCTION, "_ data", "apply_over_axes"),
}
