"""Functions that build new arrays."""

from ._model import Family, Output, entries

ENTRIES = {
    **entries(
        Family.CREATION,
        "",
        """
        zeros ones empty eye identity tri arange bartlett blackman hamming hanning kaiser
        fft.fftfreq fft.rfftfreq frombuffer fromfunction fromiter fromstring
        """,
    ),
    **entries(Family.CREATION, "", "indices", Output.VARIES),
    **entries(
        Family.CREATION, "", "diag_indices mask_indices tril_indices triu_indices", Output.ARRAYS
    ),
    **entries(
        Family.CREATION,
        "data",
        "diag_indices_from tril_indices_from triu_indices_from",
        Output.ARRAYS,
    ),
    **entries(Family.CREATION, "_ data", "full"),
    **entries(Family.CREATION, "data", "zeros_like ones_like empty_like vander"),
    **entries(Family.CREATION, "data data", "full_like geomspace"),
    **entries(Family.CREATION, "data data base:data", "logspace"),
    **entries(Family.CREATION, "data data", "linspace", Output.VARIES),
}
