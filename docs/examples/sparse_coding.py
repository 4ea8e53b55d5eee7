"""Denoising by convolutional sparse coding with 32 filters, by ADMM.

The picture's detail is written as a sum of filters, each convolved with a sparse map. Each step
solves with D.T @ D + RHO * I, which has a 32 by 32 matrix at each frequency. That matrix is the
identity plus one of rank one, so np.lazy.inv takes only the FFTs of the maps, there and back.
"""

import argparse

import jax
import numpy
import scipy.fft
from images import add_noise, psnr, read_image, save_figure

import jnpdispatch as np

FILTERS, SIDE, NOISE, RHO, STEPS = 32, 6, 0.08, 1.0, 20


def dictionary():
    """The slowest cosines on a patch, without the constant one."""
    waves = scipy.fft.dct(numpy.eye(SIDE), norm="ortho", axis=0)
    orders = sorted(numpy.ndindex(SIDE, SIDE), key=sum)[1 : FILTERS + 1]
    return np.array([numpy.outer(waves[i], waves[j]) for i, j in orders])


@jax.jit
def denoise(noisy):
    """The picture, and its maps."""
    blur = np.lazy.convolve(np.ones((SIDE - 1,) * 2) / (SIDE - 1) ** 2, noisy.shape, "wrap")
    smooth = blur @ (blur @ noisy)
    D = np.lazy.filter_bank(dictionary()[None], noisy.shape, "wrap")
    inverse = np.lazy.inv(D.T @ D + RHO * np.lazy.eye(D.shape[1]))
    data, threshold = D.T @ (noisy - smooth)[None], 2 * NOISE / RHO

    def step(_, state):
        maps, dual = state
        shifted = inverse @ (data + RHO * (maps - dual)) + dual
        dual = np.clip(shifted, -threshold, threshold)
        return shifted - dual, dual

    maps, _ = jax.lax.fori_loop(0, STEPS, step, (np.zeros_like(data),) * 2)
    return smooth + (D @ maps)[0], maps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", help="by default, scikit-image's camera picture")
    parser.add_argument("--output", default="sparse_coding.png")
    args = parser.parse_args()

    picture = read_image(args.image)
    picture = picture if picture.ndim == 2 else picture.mean(2)
    noisy = add_noise(picture, NOISE)
    restored, maps = denoise(noisy)
    pictures = {"Noisy": noisy, "Restored": restored}
    panels = {f"{title}: {psnr(x, picture):.1f} dB": x for title, x in pictures.items()}
    panels[f"Where the maps are used: {np.mean(maps != 0):.1%}"] = 8 * np.abs(maps).sum(0)
    print(*panels, sep="\n")
    save_figure(args.output, panels)


if __name__ == "__main__":
    main()
