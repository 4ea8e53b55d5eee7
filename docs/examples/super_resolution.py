"""Super-resolution with isotropic total variation, by ADMM.

The camera blurs the scene, whose edges are mirrored, and keeps every second pixel. This minimises
|A x - seen|^2 / 2 + WEIGHT * TV(x). Each step solves with A.T @ A + RHO * D.T @ D, which is
recognised as normal equations: it takes CG, preconditioned by the cosine transform.
"""

import argparse

import jax
from images import add_noise, psnr, read_image, save_figure

import jnpdispatch as np

FACTOR, WEIGHT, RHO, STEPS = 2, 3e-4, 0.01, 12


def camera(shape):
    bell = np.exp(-0.5 * (np.arange(-3, 4) / 1.2) ** 2)
    kernel = np.outer(bell, bell) / bell.sum() ** 2
    blur = np.lazy.convolve(kernel if len(shape) == 2 else kernel[..., None], shape, "reflect")
    return np.lazy.select(shape, np.s_[::FACTOR, ::FACTOR]) @ blur


@jax.jit
def restore(A, seen):
    D = np.lazy.diff(A.input_shape, (0, 1), pad=True)  # so both blocks have the picture's shape
    inverse, data = np.lazy.inv(A.T @ A + RHO * D.T @ D), A.T @ seen

    def step(_, state):
        _, slopes, dual = state
        x = inverse @ (data + RHO * (D.T @ (slopes - dual)))
        shifted = D @ x + dual
        steepness = np.hypot(*shifted.blocks)
        kept = 1 - WEIGHT / RHO / np.maximum(steepness, WEIGHT / RHO)
        slopes = np.blockarray([kept * block for block in shifted.blocks])
        return x, slopes, shifted - slopes

    flat = np.zeros_like(D @ data)
    return jax.lax.fori_loop(0, STEPS, step, (data, flat, flat))[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", help="by default, scikit-image's camera picture")
    parser.add_argument("--output", default="super_resolution.png")
    args = parser.parse_args()

    scene = np.asarray(read_image(args.image))
    A = camera(scene.shape)
    seen = add_noise(A @ scene, 0.005)
    enlarged = seen.repeat(FACTOR, 0).repeat(FACTOR, 1)[: scene.shape[0], : scene.shape[1]]
    pictures = {"Seen, enlarged": enlarged, "Restored": restore(A, seen)}
    panels = {f"{title}: {psnr(x, scene):.1f} dB": x for title, x in pictures.items()}
    print(*panels, sep="\n")
    save_figure(args.output, {"Scene": scene} | panels)


if __name__ == "__main__":
    main()
