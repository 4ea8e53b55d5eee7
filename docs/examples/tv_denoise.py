"""Total-variation denoising by the primal-dual method.

It minimises |x - noisy|^2 / 2 + weight * |D x|_1, where the finite differences D x of an (n, n)
image, of shapes (n - 1, n) and (n, n - 1), are one BlockArray.
"""

import argparse

import jax
from images import add_noise, psnr, read_image, save_figure
from tqdm import trange

import jnpdispatch as np

STEP = 0.35  # for both variables: STEP**2 * |D|**2 must be below 1, and |D|**2 is at most 8
STEPS_PER_ROUND = 20


@jax.jit
def iterate(state, noisy, weight):
    D = np.lazy.diff(noisy.shape, (0, 1))

    def step(_, state):
        x, ahead, dual = state
        dual = np.clip(dual + STEP * (D @ ahead), -weight, weight)
        new = (x - STEP * (D.T @ dual) + STEP * noisy) / (1 + STEP)
        return new, 2 * new - x, dual

    return jax.lax.fori_loop(0, STEPS_PER_ROUND, step, state)


def denoise(noisy, weight, rounds=10):
    state = noisy, noisy, np.zeros(np.lazy.diff(noisy.shape, (0, 1)).output_shape)
    for _ in trange(rounds, desc="Denoising", unit="step", unit_scale=STEPS_PER_ROUND):
        state = jax.block_until_ready(iterate(state, noisy, weight))
    return state[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", help="by default, scikit-image's camera picture")
    parser.add_argument("--noise", type=float, default=0.1, help="0 if the image is noisy already")
    parser.add_argument("--weight", type=float, default=0.07, help="more gives a smoother image")
    parser.add_argument("--output", default="tv_denoise.png")
    args = parser.parse_args()

    image = read_image(args.image)
    noisy = add_noise(image, args.noise)
    result = denoise(np.asarray(noisy), args.weight)
    before, after = psnr(noisy, image), psnr(result, image)
    print(f"PSNR against the given image: {before:.1f} dB before, {after:.1f} dB after")
    save_figure(args.output, {f"Before, {before:.1f} dB": noisy, f"After, {after:.1f} dB": result})


if __name__ == "__main__":
    main()
