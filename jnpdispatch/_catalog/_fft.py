"""Discrete Fourier transforms."""

from ._model import Family, entries

ENTRIES = {
    **entries(
        Family.FFT,
        "data",
        "fft ifft fft2 ifft2 fftn ifftn rfft irfft rfft2 irfft2 rfftn irfftn hfft ihfft",
        prefix="fft.",
    ),
}
