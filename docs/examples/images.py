"""Reading, scoring and showing images, for the examples."""

import sys
from pathlib import Path

import numpy
import skimage.data
import skimage.util
from matplotlib.figure import Figure
from PIL import Image, ImageOps


def read_image(path):
    """An image as float32 in [0, 1]: (rows, columns), or (rows, columns, 3) if it has colour.

    Transparent parts are laid on white. With no path, it is scikit-image's camera picture.
    """
    if path is None:
        return skimage.util.img_as_float32(skimage.data.camera())
    try:
        with Image.open(path) as opened:
            return _as_floats(ImageOps.exif_transpose(opened))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        sys.exit(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}")


def _as_floats(image):
    if image.mode.startswith(("I", "F")):  # converting these would clip them to 8 bits
        values = numpy.asarray(image, numpy.float32)
        if not numpy.isfinite(values).all():
            raise ValueError("it has values that are not finite")
        values = values - min(values.min(), 0)
        return values / max(values.max(), 1 if image.mode == "F" else 65535)
    values = numpy.asarray(image.convert("RGBA"), numpy.float32) / 255
    colour, alpha = values[..., :3], values[..., 3:]
    colour = colour * alpha + (1 - alpha)
    return colour[..., 0] if (colour == colour[..., :1]).all() else colour


def add_noise(image, level):
    return image + level * numpy.random.default_rng(0).standard_normal(image.shape, numpy.float32)


def psnr(image, truth):
    error = numpy.mean((numpy.asarray(image) - truth) ** 2)
    return -10 * numpy.log10(error) if error else numpy.inf


def save_figure(path, panels):
    """Write images side by side. ``panels`` maps each title to its image."""
    figure = Figure(figsize=(4.5 * len(panels), 4.8), layout="constrained")
    for axes, (title, image) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        axes.imshow(numpy.clip(numpy.asarray(image), 0, 1), cmap="gray", vmin=0, vmax=1)
        axes.set(title=title, xticks=[], yticks=[])
    write_figure(path, figure)


def write_figure(path, figure):
    try:
        figure.savefig(path, dpi=130)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot write {path}: {getattr(error, 'strerror', None) or error}")
    print(f"Wrote {Path(path)}")
