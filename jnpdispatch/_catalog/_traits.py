"""Which functions have which traits, by the first of their aliases."""

from ._model import Trait

_COMPARISONS = "equal not_equal less less_equal greater greater_equal"

MEMBERS = {
    Trait.ZERO_PRESERVING_UNARY: """
        absolute angle arcsin arcsinh arctan arctanh astype bitwise_count cbrt ceil conjugate
        deg2rad expm1 fabs fix floor imag iscomplex isinf isnan isneginf isposinf log1p negative
        positive rad2deg real rint round sign signbit sin sinh sqrt square tan tanh trunc
        scipy.special.cosm1 scipy.special.dawsn scipy.special.entr scipy.special.erf
        scipy.special.erfinv scipy.special.i1 scipy.special.i1e nn.gelu nn.hard_silu nn.hard_tanh
        nn.identity nn.mish nn.relu nn.relu6 nn.selu nn.silu nn.soft_sign nn.tanh
        """,
    Trait.ZERO_PRESERVING_BINARY: """
        add subtract multiply maximum minimum fmax fmin hypot arctan2 copysign gcd lcm ldexp
        bitwise_and bitwise_or bitwise_xor left_shift right_shift logical_and logical_or
        logical_xor not_equal less greater heaviside
        """,
    Trait.ZERO_ABSORBING: "multiply logical_and bitwise_and lcm",
    Trait.HOMOGENEOUS: """
        absolute fabs negative positive conjugate real imag add subtract maximum minimum fmax
        fmin hypot remainder fmod clip where select sum nansum mean nanmean max min nanmax nanmin
        ptp median nanmedian std nanstd trace linalg.trace cumsum nancumsum cumulative_sum
        transpose matrix_transpose swapaxes moveaxis rollaxis reshape ravel squeeze expand_dims
        broadcast_to flip fliplr flipud rot90 tile resize diag diagflat diagonal linalg.diagonal
        tril triu roll repeat delete insert append concatenate stack hstack vstack dstack
        column_stack block split array_split hsplit vsplit dsplit unstack take take_along_axis
        compress extract getitem sort diff ediff1d copy zeros_like fft.fftshift fft.ifftshift
        fft.fft fft.ifft fft.fft2 fft.ifft2 fft.fftn fft.ifftn fft.rfft fft.irfft fft.rfft2
        fft.irfft2 fft.rfftn fft.irfftn fft.hfft fft.ihfft
        """,
    Trait.SCALE_INVARIANT: f"""
        {_COMPARISONS} sign signbit angle arctan2 isnan isinf isfinite isneginf isposinf isreal
        iscomplex argmax argmin nanargmax nanargmin argsort count_nonzero nonzero argwhere
        flatnonzero searchsorted array_equal array_equiv shape ndim size iscomplexobj isrealobj
        """,
    Trait.MULTILINEAR: """
        multiply matmul dot vdot inner outer linalg.outer tensordot vecdot matvec vecmat kron
        cross linalg.cross einsum linalg.multi_dot convolve correlate
        """,
    Trait.PREDICATE: f"""
        {_COMPARISONS} isnan isinf isfinite isneginf isposinf isreal iscomplex signbit isclose
        logical_and logical_or logical_xor logical_not all any allclose array_equal array_equiv
        isin
        """,
    Trait.FLATTENING: """
        sum prod max min minmax nansum nanprod nanmax nanmin all any mean nanmean var std nanvar
        nanstd argmax argmin nanargmax nanargmin count_nonzero ptp median nanmedian percentile
        quantile nanpercentile nanquantile average linalg.norm linalg.vector_norm allclose vdot
        outer cumsum cumprod nancumsum nancumprod cumulative_sum cumulative_prod ravel resize
        diagflat flip roll repeat delete insert append concatenate take take_along_axis compress
        extract put put_along_axis place flatnonzero packbits unpackbits sort argsort unique
        unique_all unique_counts unique_inverse unique_values setdiff1d setxor1d union1d
        intersect1d bincount histogram histogram_bin_edges ediff1d scipy.special.logsumexp
        scipy.special.softmax scipy.special.log_softmax nn.logsumexp nn.logmeanexp nn.softmax
        nn.log_softmax nn.standardize
        """,
    Trait.METADATA: """
        shape ndim size result_type iscomplexobj isrealobj isscalar can_cast einsum_path
        diag_indices_from tril_indices_from triu_indices_from
        """,
}
