"""Functions that move elements without computing new ones."""

from ._model import Family, Output, entries

ENTRIES = {
    **entries(
        Family.REARRANGEMENT,
        "data",
        """
        transpose=permute_dims matrix_transpose=linalg.matrix_transpose swapaxes moveaxis
        rollaxis reshape ravel squeeze expand_dims broadcast_to flip fliplr flipud rot90 tile
        resize diag diagflat diagonal linalg.diagonal tril triu trim_zeros fft.fftshift
        fft.ifftshift lib.stride_tricks.as_strided lib.stride_tricks.sliding_window_view
        """,
    ),
    **entries(Family.REARRANGEMENT, "data constant_values:data end_values:data", "pad"),
    **entries(Family.REARRANGEMENT, "data index", "roll repeat delete"),
    **entries(Family.REARRANGEMENT, "data index data", "insert"),
    **entries(Family.REARRANGEMENT, "data data", "append"),
    **entries(
        Family.REARRANGEMENT,
        "data[]",
        "concatenate=concat stack hstack vstack dstack column_stack block",
    ),
    **entries(Family.REARRANGEMENT, "data[]", "atleast_1d atleast_2d atleast_3d", Output.VARIES),
    **entries(Family.REARRANGEMENT, "data[]", "broadcast_arrays meshgrid", Output.ARRAYS),
    **entries(
        Family.REARRANGEMENT, "data index", "split array_split hsplit vsplit dsplit", Output.ARRAYS
    ),
    **entries(Family.REARRANGEMENT, "data", "unstack", Output.ARRAYS),
}
