"""Patterns that change: a graph network's training step, products, and assembly."""

import collections
import functools
import math
import operator
import os
import re
import warnings

import jax
import jax.numpy as jnp
import numpy
import scipy.sparse
from jax.experimental import sparse

import jnpdispatch as np
from tests.helpers import compilations, temporaries

from . import matrices
from .race import race, report, summarize
from .sparse import jitted

NODES, EDGES, FEATURES, RATE = 20_000, 250_000, 64, 0.01
IRREGULAR = [matrices.elements_shuffled, matrices.tomography, matrices.uniform, matrices.power_law]


def random_graph(rng, edges):
    """Distinct edges in sorted order, with a few nodes that have very many."""
    weights = rng.permutation(numpy.arange(1, NODES + 1) ** -0.5)
    ends = rng.choice(NODES, (2, 2 * edges), p=weights / weights.sum())
    keys = numpy.sort(rng.permutation(numpy.unique(ends[0] * NODES + ends[1]))[:edges])
    return [c.astype("int32") for c in divmod(keys, NODES)]


def split_heads(x, heads):
    return x.reshape(len(x), heads, -1)


class Ours:
    def __init__(self, rows, columns, capacity=None):
        ones = numpy.ones(len(rows), "float32")
        self.graph = np.sparse.DynamicArray.from_coo(
            ones, (rows, columns), (NODES, NODES), capacity=capacity
        )

    @staticmethod
    def convolve(A, x):
        scale = jax.lax.rsqrt(A.sum(axis=1) + 1)
        return (scale[:, None] * A * scale) @ x

    @staticmethod
    def attend(A, q, k, v):
        scores = np.sparse.sampled_matmul(q.transpose(1, 0, 2), k.transpose(1, 2, 0), A)
        return (np.sparse.softmax(scores) @ v.swapaxes(0, 1)).swapaxes(0, 1)


def add_by_row(x, rows):
    return jax.ops.segment_sum(x, rows, NODES, indices_are_sorted=True)


def edge_weights(rows, columns):
    scale = jax.lax.rsqrt(add_by_row(jnp.ones(len(rows)), rows) + 1)
    return scale[rows] * scale[columns]


def softmax_by_row(scores, rows):
    peak = jax.ops.segment_max(jax.lax.stop_gradient(scores), rows, NODES, indices_are_sorted=True)
    weights = jnp.exp(scores - peak[rows])
    return weights / add_by_row(weights, rows)[rows]


class SegmentSum:
    def __init__(self, rows, columns):
        self.graph = jnp.asarray(rows), jnp.asarray(columns)

    @staticmethod
    def times(values, rows, columns, x):
        return add_by_row(values[:, None] * x[columns], rows)

    @classmethod
    def convolve(cls, graph, x):
        return cls.times(edge_weights(*graph), *graph, x)

    @classmethod
    def attend(cls, graph, q, k, v):
        """Head by head. With an axis of heads it is no quicker, and for one head far slower."""
        rows, columns = graph

        def head(q, k, v):
            return cls.times(softmax_by_row((q[rows] * k[columns]).sum(-1), rows), *graph, v)

        return jnp.stack([head(q[:, h], k[:, h], v[:, h]) for h in range(q.shape[1])], 1)


class Bcoo(SegmentSum):
    """Its scores are gathered too: ``bcoo_dot_general_sampled`` makes a matrix of nodes x nodes."""

    @staticmethod
    def times(values, rows, columns, x):
        indices, hints = (
            jnp.stack([rows, columns], 1),
            {"indices_sorted": True, "unique_indices": True},
        )
        return sparse.BCOO((values, indices), shape=(NODES, NODES), **hints) @ x


def training_step(layers, heads):
    def loss(weights, graph, x):
        hidden = jax.nn.relu(layers.convolve(graph, x @ weights[0]))
        q, k, v = (split_heads(hidden @ w, heads) for w in weights[1:])
        return jnp.mean((layers.attend(graph, q, k, v).reshape(x.shape) - x) ** 2)

    def step(weights, graph, x):
        gradients = jax.grad(loss)(weights, graph, x)
        return [w - RATE * g for w, g in zip(weights, gradients, strict=True)]

    return step


def torch_step(weights, rows, columns, x, heads):
    """The same on PyTorch's CSR tensors, or None if PyTorch is not installed."""
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # else it spins through others' turns
    try:
        import torch
    except ImportError:
        return None
    warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
    weights = [torch.tensor(numpy.asarray(w), requires_grad=True) for w in weights]
    x, rows, columns = (torch.tensor(numpy.asarray(a)) for a in (x, rows, columns))
    rows, columns = rows.long(), columns.long()
    pointers = torch.searchsorted(rows, torch.arange(NODES + 1))

    def csr(values):
        return torch.sparse_csr_tensor(
            pointers, columns, values, (NODES, NODES), check_invariants=False
        )

    def head(q, k, v):
        scores = torch.sparse.sampled_addmm(csr(torch.zeros(len(rows))), q, k.T, beta=0).values()
        peak = torch.full((NODES,), -torch.inf).scatter_reduce(0, rows, scores.detach(), "amax")
        raw = torch.exp(scores - peak[rows])
        shares = raw / torch.zeros(NODES).index_add(0, rows, raw)[rows]
        return Product.apply(shares, v)

    class Product(torch.autograd.Function):
        """PyTorch's own gradient in the values goes through a dense matrix of nodes x nodes."""

        @staticmethod
        def forward(context, values, x):
            context.save_for_backward(values, x)
            return csr(values) @ x

        @staticmethod
        def backward(context, y):
            values, x = context.saved_tensors
            sampled = torch.sparse.sampled_addmm(csr(values), y, x.T, beta=0)
            return sampled.values(), csr(values).t() @ y

    def step():
        scale = torch.rsqrt(pointers.diff() + 1.0)
        hidden = torch.relu(csr(scale[rows] * scale[columns]) @ (x @ weights[0]))
        q, k, v = (split_heads(hidden @ w, heads).unbind(1) for w in weights[1:])
        result = torch.stack(list(map(head, q, k, v)), 1).reshape(x.shape)
        gradients = torch.autograd.grad(((result - x) ** 2).mean(), weights)
        return [(w - RATE * g).detach().numpy() for w, g in zip(weights, gradients, strict=True)]

    return step


def run_training(rng):
    rows, columns = random_graph(rng, EDGES)
    x = jnp.asarray(rng.standard_normal((NODES, FEATURES), "float32"))
    weights = list(jnp.asarray(rng.standard_normal((4, FEATURES, FEATURES), "float32") / 8))
    kinds = {"ours": Ours, "segment_sum": SegmentSum, "BCOO": Bcoo}
    ratios = []
    for heads in 1, 4:
        calls = {
            name: (training_step(kind, heads), weights, kind(rows, columns).graph, x)
            for name, kind in kinds.items()
        }
        contenders = {name: jitted(*call) for name, call in calls.items()}
        if step := torch_step(weights, rows, columns, x, heads):
            contenders["PyTorch CSR"] = step
        changes = [numpy.array(step()) - numpy.array(weights) for step in contenders.values()]
        for change in changes[1:]:
            numpy.testing.assert_allclose(change, changes[0], atol=0.01 * abs(changes[0]).max())
        ratios.append(report(f"training step, {heads} head(s)", race(contenders, 7, wait=True)))
        sizes = [f"{name} {temporaries(*call) / 2**20:.0f} MB" for name, call in calls.items()]
        print(f"    temporaries: {', '.join(sizes)}")
        program = jax.jit(calls["ours"][0]).lower(*calls["ours"][1:]).compile().as_text()
        share = largest_array(program) / (EDGES * FEATURES)
        print(f"    our largest array: {share:.2f}x edges x features")
    summarize("training step", ratios, "segment_sum", 1 / 3)
    for peer in "BCOO", "PyTorch CSR":
        summarize("training step", ratios, peer)
    step = jax.jit(training_step(Ours, 1))
    with compilations() as seen:
        for edges in numpy.linspace(0, EDGES, 10, dtype=int):
            weights = step(weights, Ours(*random_graph(rng, edges), EDGES).graph, x)
    print(f"compilations for making and training on 10 graphs: {len(seen)}, target 1")


def largest_array(program):
    shapes = re.findall(r"\b[a-z]+\d*\[([\d,]+)\]", program)
    return max(math.prod(map(int, shape.split(","))) for shape in set(shapes))


def run_products(rng):
    ratios = collections.defaultdict(list)
    for kind in IRREGULAR:
        matrix = matrices.build(kind, 2_000_000, "float32")
        A, S = np.sparse.DynamicArray(matrix), np.sparse.asarray(matrix)
        peers = {
            "BCOO": sparse.BCOO.from_scipy_sparse(matrix),
            "BCSR": sparse.BCSR.from_scipy_sparse(matrix),
        }
        (m, n) = matrix.shape
        for label, f, shape in (
            ("A @ x", np.matmul, (n,)),
            ("A.T @ y", lambda a, y: np.matmul(y, a), (m,)),
            ("A @ X", np.matmul, (n, 16)),
        ):
            x = jnp.asarray(rng.random(shape, "float32"))
            times = race({"ours": jitted(f, A, x), "SparseArray": jitted(f, S, x)}, 25)
            ratios[f"dynamic {label}"].append(report(f"{kind.__name__}: {label}", times))
            for name, peer in peers.items():
                own = jitted(operator.matmul, peer, x)
                if label != "A.T @ y":
                    times = race({"ours": jitted(f, peer, x), "its own": own}, 5)
                    ratios[f"{label} on a {name}"].append(report(f"  on a {name}", times))
    for label, found in ratios.items():
        summarize(label, found, "SparseArray", 1.5 if label == "dynamic A @ x" else None)
        summarize(label, found, "its own")


def run_assembly(rng):
    ratios = []
    for n in 2_000, 100_000, 1_000_000:
        values = rng.random(10**6, "float32")
        coords = tuple(rng.integers(n, size=(2, 10**6), dtype="int32"))
        ours = functools.partial(np.sparse.DynamicArray.from_coo, shape=(n, n))
        contenders = {
            "ours": jitted(ours, *jax.device_put((values, coords))),
            "SciPy": scipy.sparse.coo_array((values, coords), shape=(n, n)).tocsr,
        }
        assert contenders["ours"]().nnz == contenders["SciPy"]().nnz
        ratios.append(report(f"from_coo, {n:,} rows", race(contenders, wait=True)))
    summarize("from_coo of 1M traced entries", ratios, "SciPy", 2)


def run_rearranging(rng):
    a, b = (
        matrices.build(kind, 10**6, "float32") for kind in (matrices.uniform, matrices.power_law)
    )
    c = matrices.build(matrices.uniform, 200_000, "float32")
    A, B, C = map(np.sparse.DynamicArray, (a, b, c))
    rows, capacity = rng.permutation(a.shape[0]).astype("int32"), (c @ c).nnz
    for label, ours, theirs in (
        ("A + B", jitted(operator.add, A, B), lambda: a + b),
        ("A.T, sorted", jitted(np.transpose, A), a.T.tocsr),
        ("A[rows]", jitted(operator.getitem, A, jnp.asarray(rows)), lambda: a[rows]),
        (
            "np.sparse.matmul",
            jitted(functools.partial(np.sparse.matmul, capacity=capacity), C, C),
            lambda: c @ c,
        ),
    ):
        report(label, race({"ours": ours, "SciPy": theirs}, wait=True))


def run():
    rng = numpy.random.default_rng(0)
    run_training(rng)
    run_products(rng)
    run_assembly(rng)
    run_rearranging(rng)
