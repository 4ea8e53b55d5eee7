"""The companion module that mirrors ``jax.nn``."""

from ._model import Family, Output, entries

ENTRIES = {
    **entries(
        Family.ELEMENTWISE,
        "data",
        """
        gelu hard_sigmoid hard_silu=hard_swish hard_tanh identity log1mexp log_sigmoid mish relu
        relu6 selu sigmoid silu=swish soft_sign softplus sparse_plus sparse_sigmoid tanh
        """,
        prefix="nn.",
    ),
    **entries(
        Family.ELEMENTWISE,
        "data alpha:data negative_slope:data b:data",
        "celu elu leaky_relu squareplus",
        prefix="nn.",
    ),
    **entries(Family.REDUCTION, "data b:data where:mask", "logsumexp", Output.VARIES, prefix="nn."),
    **entries(Family.REDUCTION, "data where:mask", "logmeanexp", prefix="nn."),
    **entries(Family.STATISTICS, "data where:mask", "softmax log_softmax", prefix="nn."),
    **entries(
        Family.STATISTICS, "data mean:data variance:data where:mask", "standardize", prefix="nn."
    ),
    **entries(Family.SIGNAL, "data", "glu", prefix="nn."),
    **entries(Family.INDEXING, "index", "one_hot", prefix="nn."),
    **entries(
        Family.CONTRACTION,
        "data data data bias:data mask:mask",
        "dot_product_attention",
        Output.VARIES,
        prefix="nn.",
    ),
    **entries(Family.CONTRACTION, "data data", "scaled_dot_general", prefix="nn."),
    **entries(Family.CONTRACTION, "data data data data", "scaled_matmul", prefix="nn."),
    **entries(Family.UTILITY, "", "get_scaled_dot_general_config", Output.OBJECT, prefix="nn."),
}
