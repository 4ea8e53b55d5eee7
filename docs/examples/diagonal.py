"""A diagonal matrix: a storage type. What it has no rule for is answered on its dense form."""

from dataclasses import dataclass

import jax

import jnpdispatch as np
from jnpdispatch import extend


def as_dense(m):
    """Leading axes of the entries are batch axes, such as jax.vmap adds."""
    return np.vectorize(np.diag, signature="(n)->(n,n)")(m.entries)


@extend.container(layer="storage", materialize=as_dense)
@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Diagonal(extend.Operators):
    entries: jax.Array


@extend.rule(Diagonal, extend.ZERO_PRESERVING_UNARY, note="stays diagonal.")
def on_entries(call):
    return Diagonal(call.map(lambda m: m.entries))


@extend.rule(Diagonal, np.add, np.subtract, np.multiply, note="stays diagonal where it can.")
def arithmetic(call):
    others = [x for x in call.operands if not isinstance(x, Diagonal)]
    scales = call.name == "multiply" and not any(map(np.ndim, others))
    is_alike = not others and len({x.shape[-1] for x in call.operands}) == 1
    return on_entries(call) if scales or is_alike else NotImplemented


@extend.rule(Diagonal, np.sum, np.trace, note="adds up the entries.")
def total(call):
    m = call.operands[0]
    return np.sum(m.entries) if call.uses_only() and m.ndim == 2 else NotImplemented


@np.matmul.register(Diagonal, Diagonal)
def compose(a, b, **options):
    return Diagonal(a.entries * b.entries) if a.shape == b.shape else NotImplemented


@np.matmul.register(Diagonal, extend.Dense, note="scales the rows.")
def scale_rows(a, b, **options):
    if options or a.ndim != 2 or np.ndim(b) not in (1, 2) or len(b) != len(a.entries):
        return NotImplemented
    return (a.entries * b.T).T


@np.linalg.inv.register(Diagonal)
def invert(a):
    return Diagonal(1 / a.entries)


extend.serializable(
    Diagonal,
    "examples.Diagonal",
    to_state=lambda m: m.entries,
    from_state=lambda entries: Diagonal(np.asarray(entries)),
)
