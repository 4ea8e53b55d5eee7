"""Racing contenders in turn, in one process, so that they share the machine's ups and downs."""

import statistics
import time

import jax

_LEAST_SECONDS = 0.025  # of one turn
RESULTS = {}  # summary line: (ratio, target)


def seconds(f, calls=1):
    start = time.perf_counter()
    for _ in range(calls - 1):
        f()
    jax.block_until_ready(f())
    return (time.perf_counter() - start) / calls


def race(contenders, rounds=15, wait=False):
    """The median seconds of each contender's call. With ``wait``, calls do not overlap."""
    if wait:
        contenders = {
            name: lambda f=f: jax.block_until_ready(f()) for name, f in contenders.items()
        }
    calls = {}
    for name, f in contenders.items():
        seconds(f)  # compile
        once = seconds(f)
        once = seconds(f, 20) if once < _LEAST_SECONDS / 20 else once
        calls[name] = max(int(_LEAST_SECONDS / once), 1)
    times = {name: [] for name in contenders}
    for turn in range(rounds):
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            times[name].append(seconds(contenders[name], calls[name]))
    return {name: statistics.median(found) for name, found in times.items()}


def spell(duration):
    return f"{duration * 1e6:.1f} µs" if duration < 1e-3 else f"{duration * 1e3:.1f} ms"


def report(label, times):
    """Print the time of "ours" as a share of each peer's, and return those ratios."""
    ratios = {name: times["ours"] / time for name, time in times.items() if name != "ours"}
    shares = "  ".join(f"{ratio:.3g}x {name}" for name, ratio in ratios.items())
    print(f"  {label:42} {spell(times['ours']):>10}  {shares}", flush=True)
    return ratios


def summarize(label, ratios, peer, target=None):
    found = [ratio[peer] for ratio in ratios if peer in ratio]
    if found:
        mean = statistics.geometric_mean(found)
        RESULTS[f"{label} / {peer}"] = mean, target
        verdict = (
            ""
            if target is None
            else f", target {target:.3g}: {'met' if mean <= target else 'MISSED'}"
        )
        print(
            f"{label}: {mean:.3g}x the time of {peer} (worst {max(found):.3g}){verdict}", flush=True
        )


def scico():
    """``scico.numpy``, if it is installed. It pins an old JAX, so install it with --no-deps."""
    try:
        import scico.numpy
    except ImportError:
        print("SCICO is left out. To race it: pip install --no-deps scico")
        return None
    return scico.numpy
