"""CT reconstruction from few views, with a sparse projection matrix and total variation.

It minimises |A x - sinogram|^2 / 2 + weight * |D x|_1 over x >= 0, by the primal-dual method. The
range of both operators, the sinogram and the two finite differences, is one BlockArray.
"""

import argparse

import jax
import skimage.data
import skimage.transform
from images import add_noise, psnr, save_figure
from projection import projection_matrix
from tqdm import trange

import jnpdispatch as np

STEPS_PER_ROUND = 25


def stacked(A, shape):
    return np.vstack([A, np.lazy.diff(shape)])


@jax.jit
def iterate(state, A, sinogram, weight):
    K = stacked(A, state[0].shape)
    # A step for each element, from the operator's absolute row and column sums.
    dual_step = np.blockarray([1 / np.maximum(A.sum(axis=1), 1e-6), 0.5])
    primal_step = 1 / (A.sum(axis=0).reshape(state[0].shape) + 4)

    def step(_, state):
        x, ahead, dual = state
        fit, edges = dual + dual_step * (K @ ahead)
        fit = (fit - dual_step[0] * sinogram) / (1 + dual_step[0])
        dual = np.blockarray([fit, np.clip(edges, -weight, weight)])
        new = np.maximum(x - primal_step * (K.T @ dual), 0)
        return new, 2 * new - x, dual

    return jax.lax.fori_loop(0, STEPS_PER_ROUND, step, state)


def reconstruct(A, sinogram, size, weight, rounds):
    x = np.zeros((size, size))
    state = x, x, np.zeros(stacked(A, x.shape).output_shape)
    label = "With TV" if weight else "Without TV"
    for _ in trange(rounds, desc=label, unit="step", unit_scale=STEPS_PER_ROUND):
        state = jax.block_until_ready(iterate(state, A, sinogram, weight))
    return state[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=128)
    parser.add_argument("--views", type=int, default=30)
    parser.add_argument("--weight", type=float, default=0.5)
    parser.add_argument("--rounds", type=int, default=20, help=f"of {STEPS_PER_ROUND} steps each")
    parser.add_argument("--output", default="ct_reconstruction.png")
    args = parser.parse_args()

    phantom = skimage.transform.resize(skimage.data.shepp_logan_phantom(), (args.size,) * 2)
    A = np.sparse.asarray(projection_matrix(args.size, args.views))
    print(f"Projection matrix: {A}")
    sinogram = add_noise(A @ phantom.ravel(), 0.3)
    panels = {"Phantom": phantom}
    for name, weight in ("Without TV", 0.0), ("With TV", args.weight):
        result = reconstruct(A, sinogram, args.size, weight, args.rounds)
        panels[f"{name}, {psnr(result, phantom):.1f} dB"] = result
    print("PSNR:", "; ".join(list(panels)[1:]))
    save_figure(args.output, panels)


if __name__ == "__main__":
    main()
