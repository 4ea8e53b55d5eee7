"""Draw the manual's pictures: ``python -m scripts.figures chart`` or ``... gallery``.

The chart shows the README's table of ratios. The gallery runs each example that its page lists.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image

ROOT = Path(__file__).parent.parent
FIGURES = ROOT / "docs" / "figures"
WIDTH = 900  # pixels


def headline_ratios() -> dict[str, float]:
    rows = re.findall(
        r"(?m)^\| (.+) \| (.+) \| ([\d.]+) \|$", (ROOT / "README.md").read_text("utf-8")
    )
    return {f"{work} / {peer}".replace("`", ""): float(ratio) for work, peer, ratio in rows}


def draw_chart() -> None:
    ratios = dict(sorted(headline_ratios().items(), key=lambda item: item[1]))
    figure = Figure(figsize=(9, 0.7 + 0.3 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    colours = ["tab:blue" if ratio <= 1 else "tab:orange" for ratio in ratios.values()]
    bars = axes.barh(list(ratios), [x - 1 for x in ratios.values()], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:g}" for ratio in ratios.values()], padding=3)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set(xscale="log", xlim=(0.005, 12), xlabel="our time over the peer's: lower is faster")
    axes.set_xticks([0.01, 0.1, 1, 10], ["0.01", "0.1", "1", "10"])
    axes.set_ylim(len(ratios) - 0.4, -0.6)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(FIGURES / "ratios.png", dpi=100)


def draw_gallery() -> None:
    page = (ROOT / "docs" / "gallery.md").read_text("utf-8")
    for name in re.findall(r"figures/(\w+)\.webp", page):
        with tempfile.TemporaryDirectory() as folder:
            script, output = ROOT / "docs" / "examples" / f"{name}.py", Path(folder, "figure.png")
            subprocess.run([sys.executable, script, "--output", output], check=True)
            with Image.open(output) as image:
                image.thumbnail((WIDTH, WIDTH), Image.Resampling.LANCZOS)
                image.convert("RGB").save(FIGURES / f"{name}.webp", quality=80)


if __name__ == "__main__":
    drawers = {"chart": draw_chart, "gallery": draw_gallery}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=drawers)
    drawers[parser.parse_args().what]()
