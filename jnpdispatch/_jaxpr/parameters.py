"""The parameters that each primitive had when our rules for it were written.

If a newer JAX adds, drops or renames one, those rules may no longer say what the primitive does.
"""

from .programs import Equation

_WINDOW = "window_dimensions window_strides padding base_dilation window_dilation"

# A name that ends in ? may be absent. A primitive that is not listed has no parameters.
_BY_PRIMITIVES = {
    "argmax argmin": "axes index_dtype",
    "broadcast_in_dim": "broadcast_dimensions shape",
    "checkpoint remat2": "jaxpr differentiated policy prevent_cse",
    "concatenate": "dimension",
    "cond": "branches branches_platforms?",
    "conj": "input_dtype",
    "conv_general_dilated": """window_strides padding lhs_dilation rhs_dilation dimension_numbers
        feature_group_count batch_group_count precision preferred_element_type""",
    "convert_element_type": "new_dtype weak_type",
    "cumsum cumprod cummax cummin cumlogsumexp": "axis reverse",
    "custom_linear_solve": "const_lengths jaxprs",
    "dot_general": "dimension_numbers precision preferred_element_type",
    "dynamic_slice": "slice_sizes",
    "fft": "fft_lengths fft_type",
    "gather": "dimension_numbers fill_value mode slice_sizes",
    "integer_pow": "y",
    "iota": "dimension dtype shape",
    "pad": "padding_config",
    "reduce_precision": "exponent_bits mantissa_bits",
    "reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or reduce_xor": "axes",
    "reduce_window_sum": _WINDOW,
    "reshape": "dimensions new_sizes",
    "rev squeeze": "dimensions",
    "round": "rounding_method",
    "scan": "jaxpr length reverse unroll num_carry? num_consts? ft_in? ft_out?",
    "scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max": """dimension_numbers
        mode unique_indices update_consts update_jaxpr""",
    "select_and_gather_add": f"{_WINDOW} select_prim",
    "shifted_sum": "window",
    "slice": "start_indices limit_indices strides",
    "sort": "dimension is_stable num_keys",
    "sparse_product": "form output is_native kernels tether",
    "split": "axis sizes",
    "stack unstack": "axis",
    "tile": "reps",
    "top_k": "axis k is_stable?",
    "transpose": "permutation",
    "triangular_solve": "left_side lower transpose_a conjugate_a unit_diagonal",
    "while": "body_jaxpr body_nconsts cond_jaxpr cond_nconsts",
}
PARAMETERS = {
    primitive: {name.removesuffix("?"): not name.endswith("?") for name in names.split()}
    for primitives, names in _BY_PRIMITIVES.items()
    for primitive in primitives.split()
}
_HINTS = frozenset({"sharding", "out_sharding", "indices_are_sorted", "unique_indices"})

# These pass their operands on, or run a program on them, whatever else they are told.
_UNAFFECTED = frozenset(
    """device_put name pvary reshard sharding_constraint
    jit pjit closed_call eval_jaxpr custom_jvp_call custom_vjp_call""".split()  # noqa: SIM905
)


def is_understood(equation: Equation) -> bool:
    """Whether it has the parameters that we expect, and no other that has a say in its values."""
    name, given = equation.primitive.name, equation.params
    known = PARAMETERS.get(name, {})
    return name in _UNAFFECTED or (
        all(key in given for key, is_needed in known.items() if is_needed)
        and all(key in known or key in _HINTS or value is None for key, value in given.items())
    )
