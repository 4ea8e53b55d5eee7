"""Total-variation deblurring by ADMM, and fitting the blur's width through it.

It minimises |H x - blurred|^2 / 2 + WEIGHT * |D x|_1. Each step solves with the same matrix,
H.T @ H + RHO * D.T @ D, which np.lazy.inv does by two real FFTs. From a wrong width, the gradient
of the restored picture's error then finds the right one, as when a lens is calibrated on a target.
"""

import argparse

import jax
import scipy.optimize
from images import add_noise, psnr, read_image, save_figure

import jnpdispatch as np

WEIGHT, RHO, STEPS, RADIUS = 2e-4, 0.01, 25, 15


def blur(width, shape):
    bell = np.exp(-0.5 * (np.arange(-RADIUS, RADIUS + 1) / width) ** 2)
    kernel = np.outer(bell, bell) / bell.sum() ** 2
    return np.lazy.convolve(kernel if len(shape) == 2 else kernel[..., None], shape, "wrap")


@jax.jit
def deblur(blurred, width):
    H, D = blur(width, blurred.shape), np.lazy.diff(blurred.shape, (0, 1), wrap=True)
    inverse, data = np.lazy.inv(H.T @ H + RHO * D.T @ D), H.T @ blurred

    @jax.checkpoint
    def step(_, state):
        _, edges, dual = state
        x = inverse @ (data + RHO * (D.T @ (edges - dual)))
        shifted = D @ x + dual
        dual = np.clip(shifted, -WEIGHT / RHO, WEIGHT / RHO)
        return x, shifted - dual, dual

    edges = D @ blurred
    return jax.lax.fori_loop(0, STEPS, step, (blurred, edges, np.zeros_like(edges)))[0]


def fit_width(blurred, sharp, guess):
    @jax.jit
    @jax.value_and_grad
    def error(width):
        return np.log(np.mean((deblur(blurred, width[0]) - sharp) ** 2))

    bounds = [(0.3, RADIUS / 3)]
    return scipy.optimize.minimize(error, [guess], jac=True, bounds=bounds, tol=1e-3).x[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", help="by default, scikit-image's camera picture")
    parser.add_argument("--width", type=float, default=2.5, help="of the blur, in pixels")
    parser.add_argument("--guess", type=float, default=1.2, help="where the fit starts")
    parser.add_argument("--output", default="tv_deblur.png")
    args = parser.parse_args()

    sharp = np.asarray(read_image(args.image))
    blurred = add_noise(blur(args.width, sharp.shape) @ sharp, 0.005)
    width = fit_width(blurred, sharp, args.guess)
    pictures = {
        f"Blurred by {args.width:.2f} px": blurred,
        f"Restored for the guess, {args.guess:.2f} px": deblur(blurred, args.guess),
        f"Restored for the fit, {width:.2f} px": deblur(blurred, width),
    }
    panels = {f"{title}: {psnr(x, sharp):.1f} dB": x for title, x in pictures.items()}
    print(*panels, sep="\n")
    save_figure(args.output, panels)


if __name__ == "__main__":
    main()
