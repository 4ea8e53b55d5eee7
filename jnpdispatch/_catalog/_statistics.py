"""Histograms and covariances."""

from ._model import Family, Output, entries

ENTRIES = {
    **entries(Family.STATISTICS, "index weights:data", "bincount"),
    **entries(Family.STATISTICS, "data y:data", "corrcoef"),
    **entries(Family.STATISTICS, "data y:data fweights:index aweights:data", "cov"),
    **entries(
        Family.STATISTICS, "data bins:data weights:data", "histogram histogramdd", Output.ARRAYS
    ),
    **entries(Family.STATISTICS, "data bins:data weights:data", "histogram_bin_edges"),
    **entries(Family.STATISTICS, "data data bins:data weights:data", "histogram2d", Output.ARRAYS),
}
