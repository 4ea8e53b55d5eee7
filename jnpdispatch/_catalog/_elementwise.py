"""Functions applied element by element, after broadcasting."""

from ._model import Family, Output, entries

ENTRIES = {
    **entries(
        Family.ELEMENTWISE,
        "data",
        """
        absolute=abs arccos=acos arccosh=acosh angle arcsin=asin arcsinh=asinh arctan=atan
        arctanh=atanh bitwise_count invert=bitwise_invert=bitwise_not cbrt ceil conjugate=conj
        cos cosh deg2rad=radians rad2deg=degrees exp exp2 expm1 fabs fix floor i0 imag iscomplex
        isfinite isinf isnan isneginf isposinf isreal log log10 log1p log2 logical_not negative
        positive real reciprocal rint round=around sign signbit sin sinc sinh spacing sqrt
        square tan tanh trunc astype
        """,
    ),
    **entries(Family.ELEMENTWISE, "data", "frexp modf", Output.ARRAYS),
    **entries(
        Family.ELEMENTWISE,
        "data data",
        """
        add arctan2=atan2 bitwise_and left_shift=bitwise_left_shift bitwise_or
        right_shift=bitwise_right_shift bitwise_xor copysign divide=true_divide equal
        floor_divide fmax fmin fmod gcd greater greater_equal heaviside hypot lcm ldexp less
        less_equal logaddexp logaddexp2 logical_and logical_or logical_xor maximum minimum
        remainder=mod multiply nextafter not_equal subtract
        """,
    ),
    **entries(Family.ELEMENTWISE, "data data", "divmod", Output.ARRAYS),
    **entries(Family.ELEMENTWISE, "data exponent", "power=pow float_power"),
    **entries(Family.ELEMENTWISE, "data data rtol:data atol:data", "isclose"),
    **entries(Family.ELEMENTWISE, "data data data", "clip"),
    **entries(Family.ELEMENTWISE, "mask data data", "where", Output.VARIES),
    **entries(Family.ELEMENTWISE, "mask[] data[] default:data", "select"),
    **entries(Family.ELEMENTWISE, "data nan:data posinf:data neginf:data", "nan_to_num"),
}
