"""The companion module that mirrors ``jax.random``."""

from ._model import Family, Output, entries

ENTRIES = {
    **entries(
        Family.RANDOM,
        "",
        """
        ball bits cauchy exponential generalized_normal gumbel laplace logistic maxwell normal
        orthogonal rademacher
        """,
        prefix="random.",
    ),
    **entries(
        Family.RANDOM,
        "_ data",
        """
        bernoulli categorical chisquare dirichlet gamma geometric loggamma lognormal pareto
        permutation poisson rayleigh t wald
        """,
        prefix="random.",
    ),
    **entries(
        Family.RANDOM,
        "_ data data",
        """
        beta binomial double_sided_maxwell f multinomial multivariate_normal truncated_normal
        weibull_min
        """,
        prefix="random.",
    ),
    **entries(Family.RANDOM, "_ data data data", "triangular", prefix="random."),
    **entries(Family.RANDOM, "_ data p:data", "choice", prefix="random."),
    **entries(Family.RANDOM, "minval:data maxval:data", "randint uniform", prefix="random."),
    **entries(
        Family.UTILITY,
        "",
        "PRNGKey clone fold_in key key_data split wrap_key_data",
        prefix="random.",
    ),
    **entries(Family.UTILITY, "", "key_dtype key_impl", Output.OBJECT, prefix="random."),
}
