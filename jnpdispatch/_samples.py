"""Valid arguments for every function that takes arrays."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy


class Sample:
    """Stands for a random array, which a check may replace by a container."""

    def __init__(self, kind: str, *shape: int) -> None:
        self.kind, self.shape = kind, shape

    def draw(self, rng: numpy.random.Generator) -> Any:
        values = rng.uniform(0.2, 0.9, self.shape)
        if self.kind == "int":
            return rng.integers(1, 4, self.shape).astype("int32")
        if self.kind == "byte":
            return rng.integers(1, 256, self.shape).astype("uint8")
        if self.kind == "bool":
            return rng.permutation(numpy.arange(values.size) % 3 > 0).reshape(self.shape)
        if self.kind == "definite":
            values = (values + values.T) / 4 + 2 * numpy.eye(len(values))
        elif self.kind == "sorted":
            values = numpy.sort(values)
        elif self.kind != "positive":
            values = values * rng.choice([-1, 1], self.shape)
        if self.kind == "complex":
            return (values + 1j * rng.uniform(-1, 1, self.shape)).astype("complex64")
        return values.astype("float32")


class Case(NamedTuple):
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


M, V, T, V3 = Sample("real", 4, 4), Sample("real", 4), Sample("real", 2, 4, 4), Sample("real", 3)
POSITIVE, DEFINITE, COMPLEX = (Sample(kind, 4, 4) for kind in ("positive", "definite", "complex"))
INTS, INT_VECTOR, MASK = Sample("int", 4, 4), Sample("int", 4), Sample("bool", 4, 4)
SORTED, WEIGHTS = Sample("sorted", 4), Sample("positive", 4)
PICKS = numpy.array([2, 0, 2])

# A sparse numerator stays zero beside a zero divisor, so these get one container at a time.
DIVISIONS = frozenset({"divide", "floor_divide", "remainder", "fmod", "divmod"})


def _cases(names: str, *args: Any, **kwargs: Any) -> Iterator[Case]:
    return (Case(name, args, kwargs) for name in names.split())


def _linalg(names: str, *args: Any, **kwargs: Any) -> Iterator[Case]:
    return (Case(f"linalg.{name}", args, kwargs) for name in names.split())


_REDUCTIONS = """
        sum prod max min minmax nansum nanprod nanmax nanmin all any mean nanmean var std nanvar
        nanstd argmax argmin nanargmax nanargmin count_nonzero ptp median nanmedian average cumsum
        cumprod nancumsum nancumprod linalg.vector_norm
        """

CASES = [
    *_cases(
        """
        absolute angle arccos arccosh arcsin arcsinh arctan arctanh cbrt ceil conjugate cos cosh
        deg2rad exp exp2 expm1 fabs floor frexp i0 imag iscomplex isfinite isinf isnan isneginf
        isposinf isreal log1p logical_not modf nan_to_num negative positive rad2deg real
        reciprocal rint round sign signbit sin sinc sinh spacing square tan tanh trunc
        """,
        M,
    ),
    *_cases("log log10 log2 sqrt", POSITIVE),
    *_cases("absolute angle conjugate imag real sum", COMPLEX),
    *_cases("bitwise_count invert sum mean", INTS),
    *_cases(
        """
        add arctan2 copysign divide divmod equal floor_divide fmax fmin fmod greater greater_equal
        heaviside hypot isclose less less_equal logaddexp logaddexp2 logical_and logical_or
        logical_xor maximum minimum multiply not_equal remainder subtract
        """,
        M,
        M,
    ),
    *_cases("nextafter", POSITIVE, POSITIVE),
    *_cases("add multiply divide maximum greater", M, 0.5),
    *_cases("subtract multiply divide less", 0.5, M),
    *_cases("add multiply", M, V),
    *_cases("power float_power", POSITIVE, POSITIVE),
    *_cases("power", M, 2),
    *_cases("bitwise_and bitwise_or bitwise_xor gcd lcm left_shift right_shift", INTS, INTS),
    *_cases("ldexp", M, INTS),
    # Not floats to float16, whose gradient cannot meet a tolerance that is meant for float32.
    *_cases("astype", M, "complex64"),
    *_cases("astype", INTS, "float16"),
    *_cases("clip", M, -0.3, 0.5),
    *_cases("clip", M, min=0.3),
    *_cases("where", MASK, M, M),
    *_cases("where", MASK, M, 0),
    *_cases("select", [MASK, MASK], [M, M]),
    *_cases(_REDUCTIONS, M),
    *_cases(f"{_REDUCTIONS} cumulative_sum cumulative_prod", M, axis=0),
    *_cases("sum max mean", M, axis=1),
    *_cases("sum max mean var argmax", T, axis=1, keepdims=True),
    *_cases("sum mean var any", M, axis=1, where=MASK),
    *_cases("max sum", M, initial=0.5),
    *_cases("percentile nanpercentile", M, 30),
    *_cases("quantile nanquantile", M, 0.3),
    *_cases("average", M, weights=POSITIVE),
    *_cases("trace linalg.trace linalg.norm linalg.matrix_norm trapezoid unwrap", M),
    *_cases("allclose array_equal array_equiv", M, M),
    *_cases("apply_along_axis", jnp.sort, 0, M),
    *_cases("apply_over_axes", jnp.sum, M, (0,)),
    *_cases("add.reduce maximum.reduce multiply.reduce add.accumulate", M),
    *_cases("multiply.outer", V, V),
    *_cases("add.reduceat", M, numpy.array([0, 2])),
    *_cases("add.at", M, PICKS, 1.0, inplace=False),
    *_cases("matmul dot vdot inner outer tensordot vecdot kron", M, M),
    *_cases("matmul dot matvec", M, V),
    *_cases("tensordot", M, T, axes=(1, 1)),
    *_cases("matmul vecmat", V, M),
    *_cases("matmul linalg.outer", V, V),
    *_cases("vdot vecdot", COMPLEX, COMPLEX),
    *_cases("cross linalg.cross", V3, V3),
    *_cases("einsum", "ij,kj->ik", M, M),
    *_linalg("multi_dot", [M, M, M]),
    *_linalg("matrix_power", M, 3),
    *_cases(
        """
        transpose matrix_transpose ravel squeeze flip fliplr flipud rot90 diag diagflat diagonal
        linalg.diagonal tril triu fft.fftshift fft.ifftshift atleast_1d atleast_2d atleast_3d
        unstack diff ediff1d gradient array asarray copy zeros_like ones_like nonzero argwhere
        flatnonzero sort argsort sort_complex unique unique_all unique_counts unique_inverse
        unique_values cov corrcoef histogram histogram_bin_edges diag_indices_from
        tril_indices_from triu_indices_from shape ndim size result_type iscomplexobj isrealobj
        isscalar iterable
        """,
        M,
    ),
    *_cases("diag trim_zeros vander poly polyder polyint roots", V),
    *_cases("swapaxes moveaxis rollaxis", T, 2, 0),
    *_cases("swapaxes moveaxis rollaxis", M, 1, 0),
    *_cases("reshape resize", M, (2, 8)),
    *_cases("expand_dims pad roll partition argpartition delete full_like", M, 1),
    *_cases("roll repeat delete", M, 2, axis=1),
    *_cases("tile repeat split array_split hsplit vsplit top_k", M, 2),
    *_cases("dsplit", T, 2),
    *_cases("broadcast_to", M, (2, 4, 4)),
    *_cases("full", (4, 4), M),
    *_cases("insert", M, 1, V, axis=0),
    *_cases("append broadcast_arrays isin setdiff1d setxor1d union1d intersect1d", M, M),
    *_cases("concatenate stack hstack vstack dstack column_stack block lexsort array", [M, M]),
    *_cases("take", M, PICKS, axis=1),
    *_cases("take", M, PICKS),
    *_cases("take_along_axis", M, INTS, axis=1),
    *_cases("compress", numpy.array([True, False, True, True]), M, axis=0),
    *_cases("extract", MASK, M),
    *_cases("choose", INTS, [M, M, M, M], mode="clip"),
    *_cases("put", M, numpy.array([1, 6]), 2.0, inplace=False),
    *_cases("put_along_axis", M, numpy.array([[1, 0, 3, 2]]), 2.0, 0, inplace=False),
    *_cases("place", M, MASK, 2.0, inplace=False),
    *_cases("fill_diagonal", M, 2.0, inplace=False),
    *_cases("piecewise", M, [MASK], [jnp.sin, 1.0]),
    *_cases("ravel_multi_index", (INTS, INTS), (4, 4), mode="clip"),
    *_cases("unravel_index", INTS, (2, 3)),
    *_cases("ix_", INT_VECTOR, INT_VECTOR),
    *_cases("linspace logspace", V, V, 3),
    *_cases("geomspace", WEIGHTS, WEIGHTS, 3),
    *_cases("packbits", MASK),
    *_cases("unpackbits", Sample("byte", 4)),
    *_cases("searchsorted", SORTED, M),
    *_cases("digitize", M, SORTED),
    *_cases("interp", M, SORTED, V),
    *_cases("bincount", INT_VECTOR, length=5),
    *_cases("histogramdd", M, bins=2),
    *_cases(
        "histogram2d meshgrid convolve correlate polyadd polysub polymul polydiv polyval", V, V
    ),
    *_cases("polyfit", SORTED, V, 1),
    *_linalg(
        "cholesky cond det eig eigh eigvals eigvalsh inv matrix_rank pinv qr slogdet svd svdvals",
        DEFINITE,
    ),
    *_linalg("tensorinv", DEFINITE, 1),
    *_linalg("solve lstsq tensorsolve solve_triangular", DEFINITE, V),
    *_cases(
        """
        fft.fft fft.ifft fft.fft2 fft.ifft2 fft.fftn fft.ifftn fft.rfft fft.irfft fft.rfft2
        fft.irfft2 fft.rfftn fft.irfftn fft.hfft fft.ihfft
        """,
        M,
    ),
]
