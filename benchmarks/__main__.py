"""Race jnpdispatch against its peers. A ratio is our time over theirs, so lower is better."""

import argparse
import os

import jax

import jnpdispatch as np

from . import (
    blocks,
    compiling,
    composed,
    direct,
    dispatch,
    eager,
    gpu,
    graphs,
    growth,
    imaging,
    jacobians,
    lifted,
    loops,
    race,
    sharded,
    solves,
    sparse,
    stiff,
    structured,
    views,
)

SUITES = {
    "dispatch": dispatch.run,
    "denoise": blocks.run_denoising,
    "blocks": blocks.run,
    "eager": eager.run,
    "sparse": sparse.run,
    "gpu": gpu.run,
    "growth": growth.run,
    "sharded": sharded.run,
    "graphs": graphs.run,
    "direct": direct.run,
    "multigrid": solves.run,
    "iterations": solves.run_iterations,
    "loops": loops.run,
    "compiling": compiling.run,
    "repeats": loops.run_repeats,
    "stiff": stiff.run,
    "structured": structured.run,
    "imaging": imaging.run,
    "composed": composed.run,
    "jacobians": jacobians.run,
    "lift": lifted.run,
    "large-float32": lambda: sparse.run_large("float32"),
    "large-float64": lambda: sparse.run_large("float64"),
    "patterns": sparse.run_dropped_patterns,
    "views": views.run,
}


def plot(path):
    from matplotlib.figure import Figure

    labels, (ratios, targets) = list(race.RESULTS), zip(*race.RESULTS.values(), strict=True)
    figure = Figure(figsize=(9, 0.9 + 0.27 * len(labels)), layout="constrained")
    axes = figure.subplots()
    colours = ["tab:blue" if ratio <= 1 else "tab:orange" for ratio in ratios]
    axes.barh(labels, [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.scatter(
        [target or float("nan") for target in targets],
        labels,
        marker="|",
        color="black",
        s=120,
        label="target",
    )
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set(
        xscale="log",
        xlabel="our time over the peer's (lower is better)",
        ylim=(len(labels) - 0.4, -0.6),
    )
    axes.legend(loc="upper left")
    figure.savefig(path, dpi=90)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "suites", nargs="*", metavar="SUITE", help=f"by default all: {', '.join(SUITES)}"
)
parser.add_argument("--plot", metavar="PNG", help="also draw the summary ratios")
parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="by default cpu")
args = parser.parse_args()
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the peers need memory too
jax.config.update("jax_platforms", "cpu" if args.device == "cpu" else f"{args.device},cpu")
if unknown := set(args.suites) - set(SUITES):
    parser.error(f"there is no suite {unknown.pop()}")
np.show_config()
for name in args.suites or SUITES:
    print(f"\n== {name}")
    SUITES[name]()
if args.plot:
    plot(args.plot)
