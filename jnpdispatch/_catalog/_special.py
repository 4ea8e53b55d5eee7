"""The companion module that mirrors ``jax.scipy.special``."""

from ._model import Family, Output, entries

ENTRIES = {
    **entries(
        Family.ELEMENTWISE,
        "data",
        """
        cosm1 dawsn digamma entr erf erfc erfcinv erfcx erfinv exp1 expi expit factorial gamma
        gammaln gammasgn i0 i0e i1 i1e log_ndtr loggamma logit multigammaln ndtr ndtri ndtri_exp
        spence wofz
        """,
        prefix="scipy.special.",
    ),
    **entries(Family.ELEMENTWISE, "data", "fresnel sici", Output.ARRAYS, prefix="scipy.special."),
    **entries(
        Family.ELEMENTWISE,
        "data data",
        """
        beta betaln boxcox boxcox1p comb expn gammainc gammaincc gammainccinv gammaincinv iv jn
        kl_div kn owens_t poch polygamma rel_entr xlog1py xlogy yn zeta
        """,
        prefix="scipy.special.",
    ),
    **entries(
        Family.ELEMENTWISE, "data data data", "betainc betaincinv hyp1f1", prefix="scipy.special."
    ),
    **entries(
        Family.ELEMENTWISE, "data data data data", "hyp2f1 sph_harm_y", prefix="scipy.special."
    ),
    **entries(
        Family.REDUCTION,
        "data b:data where:mask",
        "logsumexp",
        Output.VARIES,
        prefix="scipy.special.",
    ),
    **entries(Family.STATISTICS, "data", "softmax log_softmax", prefix="scipy.special."),
    **entries(Family.CREATION, "", "bernoulli", prefix="scipy.special."),
    **entries(Family.POLYNOMIAL, "data", "bessel_jn", prefix="scipy.special."),
    **entries(
        Family.POLYNOMIAL, "_ _ data", "lpmn lpmn_values", Output.VARIES, prefix="scipy.special."
    ),
}
