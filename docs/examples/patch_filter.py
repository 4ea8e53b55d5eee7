"""The guided filter, which smooths an image and keeps its edges.

In every patch it fits the line a * pixel + b that keeps the patch if it varies much more than the
noise, and flattens it otherwise. The patches are a view, and are never stored.
"""

import argparse

import jax
from images import add_noise, psnr, read_image, save_figure

import jnpdispatch as np

SIDE = 7
PATCH = (-2, -1)


def patches(x):
    padded = np.pad(x, [(SIDE // 2,) * 2] * 2 + [(0, 0)] * (x.ndim - 2), mode="reflect")
    return np.lib.stride_tricks.sliding_window_view(padded, (SIDE, SIDE), axis=(0, 1))


@jax.jit
def guided_filter(x, noise):
    mean, variance = patches(x).mean(PATCH), patches(x).var(PATCH)
    slope = np.maximum(1 - 1.2 * noise**2 / np.maximum(variance, 1e-12), 0)
    # Each pixel averages the lines of the patches around it, favouring the nearest.
    bell = np.hanning(SIDE + 2)[1:-1]
    kernel = np.outer(bell, bell) / bell.sum() ** 2
    a, b = (np.tensordot(patches(y), kernel) for y in (slope, (1 - slope) * mean))
    return a * x + b


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", help="by default, scikit-image's camera picture")
    parser.add_argument("--noise", type=float, default=0.06)
    parser.add_argument("--output", default="patch_filter.png")
    args = parser.parse_args()

    image = read_image(args.image)
    noisy = add_noise(image, args.noise)
    result = guided_filter(noisy, args.noise)
    before, after = psnr(noisy, image), psnr(result, image)
    print(f"PSNR against the given image: {before:.1f} dB before, {after:.1f} dB after")
    save_figure(args.output, {f"Before, {before:.1f} dB": noisy, f"After, {after:.1f} dB": result})


if __name__ == "__main__":
    main()
