"""A graph network that predicts a molecule's polar surface area, trained by one compiled step.

Each step sees new molecules, so new numbers of atoms and bonds, as one block-diagonal DynamicArray.
The network has a convolution and an attention layer.

The molecules are the first 5,000 of the US National Cancer Institute's open database. RDKit
(rdkit.org) ships them, each with its area as computed by the method of Ertl, Rohde and Selzer
(J. Med. Chem. 43, 2000).
"""

import argparse
import csv
from pathlib import Path
from typing import NamedTuple

import jax
import numpy
import optax
import scipy.sparse
from images import write_figure
from matplotlib.figure import Figure
from rdkit import Chem, RDConfig, rdBase
from tqdm import trange

import jnpdispatch as np
from jnpdispatch import nn
from jnpdispatch.sparse import DynamicArray

ATOMS, ENTRIES, MOLECULES = 512, 1536, 32  # the most in one step
ELEMENTS = {"C": 0, "N": 1, "O": 2, "S": 3, "P": 4}
FEATURES, WIDTH, HEADS, UNIT = 12, 64, 4, 50  # areas are learnt in units of 50 Å²


class Molecule(NamedTuple):
    atoms: numpy.ndarray
    bonds: scipy.sparse.sparray  # each bond's order, and ones on the diagonal
    area: float


def describe(atom):
    features = numpy.zeros(FEATURES, "float32")
    features[[ELEMENTS.get(atom.GetSymbol(), 5), 6 + min(atom.GetTotalNumHs(), 3)]] = 1
    features[10:] = atom.GetIsAromatic(), atom.GetFormalCharge()
    return features


def read_molecules():
    rdBase.DisableLog("rdApp.*")  # it refuses a few metal complexes, which are left out
    with open(Path(RDConfig.RDDataDir, "NCI", "first_5k.tpsa.csv"), encoding="ascii") as file:
        rows = [row for row in csv.reader(file) if not row[0].startswith("#")]
    for smiles, area in rows:
        if molecule := Chem.MolFromSmiles(smiles):
            atoms = numpy.stack([describe(atom) for atom in molecule.GetAtoms()])
            bonds = Chem.GetAdjacencyMatrix(molecule, useBO=True) + numpy.eye(len(atoms))
            yield Molecule(atoms, scipy.sparse.coo_array(bonds.astype("float32")), float(area))


def pack(molecules):
    """As many of the first molecules as fit, in arrays whose shapes never change."""
    sizes = numpy.cumsum([(len(m.atoms), m.bonds.nnz) for m in molecules[:MOLECULES]], 0)
    atoms, bonds, areas = zip(*molecules[: (sizes <= (ATOMS, ENTRIES)).all(1).sum()], strict=True)
    owners = numpy.repeat(range(len(atoms)), list(map(len, atoms)))
    graph = scipy.sparse.block_diag(bonds, "coo")
    graph.resize(ATOMS, ATOMS)
    members = numpy.ones(len(owners), "float32"), (owners, numpy.arange(len(owners)))
    inputs = (
        DynamicArray(graph, capacity=ENTRIES),
        numpy.pad(numpy.concatenate(atoms), [(0, ATOMS - len(owners)), (0, 0)]),
        DynamicArray.from_coo(*members, (MOLECULES, ATOMS), capacity=ATOMS),
    )
    return inputs, numpy.float32(areas)


def convolve(weights, A, x):
    scale = jax.lax.rsqrt(np.maximum(A.sum(axis=1), 1))
    return nn.relu((scale[:, None] * A * scale) @ x @ weights["near"] + x @ weights["own"])


def attend(weights, A, x):
    q, k, v = np.einsum("nf,thfd->thnd", x, weights["heads"])
    scores = np.sparse.sampled_matmul(q, k.mT / k.shape[-1] ** 0.5, pattern=A)
    return nn.relu(x + np.hstack(np.sparse.softmax(scores) @ v))


def predict(weights, A, atoms, members):
    return members @ attend(weights, A, convolve(weights, A, atoms)) @ weights["out"]


def initial_weights(rng):
    shapes = {
        "near": (FEATURES, WIDTH),
        "own": (FEATURES, WIDTH),
        "heads": (3, HEADS, WIDTH, WIDTH // HEADS),
    }
    weights = {name: rng.normal(0, shape[-2] ** -0.5, shape) for name, shape in shapes.items()}
    return jax.tree.map(lambda w: np.asarray(w, "float32"), weights | {"out": numpy.zeros(WIDTH)})


def train(molecules, steps, rng):
    optimiser = optax.adam(optax.cosine_decay_schedule(0.005, steps))
    weights, errors, bonds = initial_weights(rng), [], set()
    state, traces = optimiser.init(weights), []

    def loss(weights, inputs, areas, count):
        return np.abs(predict(weights, *inputs) - areas / UNIT).sum() / count

    @jax.jit
    def step(weights, state, *batch):
        traces.append(None)
        error, gradients = jax.value_and_grad(loss)(weights, *batch)
        updates, state = optimiser.update(gradients, state)
        return optax.apply_updates(weights, updates), state, UNIT * error

    for _ in (progress := trange(steps, desc="Training", unit="step")):
        inputs, areas = pack([molecules[i] for i in rng.choice(len(molecules), MOLECULES)])
        padded = numpy.pad(areas, (0, MOLECULES - len(areas)))
        weights, state, error = step(weights, state, inputs, padded, len(areas))
        errors.append(float(error))
        bonds.add(int(inputs[0].nnz))
        progress.set_postfix_str(f"error {numpy.mean(errors[-50:]):.1f} Å²", refresh=False)
    print(f"Graphs of {min(bonds)} to {max(bonds)} entries, compilations: {len(traces)}")
    return weights, errors


def predict_all(weights, molecules):
    found, compiled = [], jax.jit(predict)
    while len(found) < len(molecules):
        inputs, areas = pack(molecules[len(found) :])
        found += compiled(weights, *inputs).tolist()[: len(areas)]
    return UNIT * numpy.array(found)


def draw(path, errors, areas, predicted):
    figure = Figure(figsize=(9.5, 4.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.semilogy(errors, linewidth=0.7)
    left.set(title="Training", xlabel="step", ylabel="mean absolute error, Å²")
    right.axline((0, 0), slope=1, color="grey", linewidth=0.8)
    right.scatter(areas, predicted, s=8)
    right.set(title="Held-out molecules", xlabel="polar surface area, Å²", ylabel="predicted, Å²")
    write_figure(path, figure)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--output", default="graph_network.png")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    rng, molecules = numpy.random.default_rng(0), list(read_molecules())
    rng.shuffle(molecules)
    held_out, training = molecules[:500], molecules[500:]
    weights, errors = train(training, args.steps, rng)
    areas, predicted = numpy.array([m.area for m in held_out]), predict_all(weights, held_out)
    guess = numpy.median([m.area for m in training])
    print(
        f"Held-out error: {abs(guess - areas).mean():.1f} Å² by guessing the median, "
        f"{abs(predicted - areas).mean():.1f} Å² by the network"
    )
    draw(args.output, errors, areas, predicted)


if __name__ == "__main__":
    main()
