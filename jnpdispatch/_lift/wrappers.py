"""Refusing a program that would give a wrapper type's own functions another meaning.

A storage type means its dense form, so any way to a result is as good as another. A wrapper may
mean more: a masked array's ``mean`` is not its sum over its size. But JAX traces ``jnp.mean`` to
just that, and the program does not say which function its primitives came from.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import jax

from .._catalog import CATALOG
from .._derived.derivations import derived
from .._dispatch import table
from .._errors import DispatchError
from .._jaxpr import Program, within
from ..extend import namespace as np
from .densify import unreported
from .step import on_host

# Functions that are made of several primitives, by those that every call of them has.
MADE_OF = {
    name: frozenset(primitives.split())
    for primitives, names in {
        "reduce_sum div": "mean average var std nanmean nanvar nanstd",
        "sort": "sort argsort median nanmedian quantile nanquantile percentile nanpercentile",
        "reduce_sum sqrt": "linalg.norm linalg.vector_norm",
        "reduce_sum ne": "nansum count_nonzero",
        "reduce_prod ne": "nanprod",
        "reduce_max ne": "nanmax",
        "reduce_min ne": "nanmin",
        "reduce_max reduce_min sub": "ptp",
        "reduce_sum exp": "nn.softmax nn.log_softmax nn.logsumexp",
    }.items()
    for name in names.split()
}


def _has_own_rule(cls: type, name: str) -> bool:
    """A rule that names the function. One for a trait holds for each of its parts as well."""
    snapshot = table.current
    refs = [kind.ref for kind in snapshot.lineage(cls)]
    handlers = [
        rule.handler
        for ref in refs
        if (rule := snapshot.rules.get((ref, name))) and rule.support != "refuses"
    ]
    firsts = [signature.types[0] for signature in snapshot.signatures.get(name, {})]
    return any(inspect.unwrap(handler) is not derived for handler in handlers) or any(
        table.same_type(first, ref) for first in firsts for ref in refs
    )


def _has_blanket_rule(cls: type) -> bool:
    snapshot = table.current
    targets = None, CATALOG["mean"].family
    return any((kind.ref, x) in snapshot.rules for kind in snapshot.lineage(cls) for x in targets)


def _counts_every_element(x: Any) -> bool:
    """Whether its mean is seen to be its sum over its size. Traced values show nothing."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(x)):
        return False
    with on_host(), unreported("allow"):
        return bool(np.allclose(np.mean(x), np.sum(x) / np.size(x), rtol=1e-4))


def check_meaning(program: Program, operands: Sequence[Any]) -> None:
    wrapped = [x for x in operands if (kind := table.kind_of(type(x))) and kind.layer == "wrapper"]
    used = {x.primitive.name for x in within(*program.eqns)} if wrapped else set()
    suspects = [name for name, primitives in MADE_OF.items() if primitives <= used]
    for x in wrapped:
        own = [name for name in suspects if _has_own_rule(type(x), name)]
        if not own and "mean" in suspects and _has_blanket_rule(type(x)):
            own = [] if _counts_every_element(x) else ["mean"]
        if own:
            cls = type(x).__name__
            raise DispatchError(
                f"np.lift({cls}): {cls} has its own rule for np.{own[0]}, but JAX breaks that "
                f"function into {' and '.join(sorted(MADE_OF[own[0]]))}, which this program uses. "
                f"The result could lose the type's meaning. Call np.{own[0]} outside the lifted "
                f"function, or pass what the {cls} holds."
            )
