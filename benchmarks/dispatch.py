"""What the wrapper costs."""

import statistics
import subprocess
import sys

import jax.numpy as jnp

import jnpdispatch as np
from jnpdispatch import extend

from .race import race, report, scico, spell, summarize

_IMPORT = """
import sys, time
sys.dont_write_bytecode = False  # as in an installed package
start = time.perf_counter()
import jax.numpy
middle = time.perf_counter()
import jnpdispatch
print(middle - start, time.perf_counter() - middle)
"""


def plain_calls(label, peers):
    x = jnp.arange(16.0)
    mask = x > 3
    calls = {
        "sin": lambda xp: lambda f=xp.sin: f(x),
        "add": lambda xp: lambda f=xp.add: f(x, x),
        "sum(axis=0)": lambda xp: lambda f=xp.sum: f(x, axis=0),
        "where": lambda xp: lambda f=xp.where: f(mask, x, x),
        "concatenate": lambda xp: lambda f=xp.concatenate: f([x, x]),
        "dot": lambda xp: lambda f=xp.dot: f(x, x),
        "reshape": lambda xp: lambda f=xp.reshape: f(x, (4, 4)),
        "zeros": lambda xp: lambda f=xp.zeros: f((4, 4)),
    }
    ratios = [
        report(name, race({who: call(xp) for who, xp in ({"ours": np} | peers).items()}, 61))
        for name, call in calls.items()
    ]
    summarize(label, ratios, "jnp", 1.1)
    summarize(label, ratios, "SCICO")


def run():
    snp = scico()
    plain_calls("Plain call", {"jnp": jnp} | ({"SCICO": snp} if snp else {}))
    with extend.scope():
        for i in range(200):
            cls = extend.container(type(f"T{i}", (), {}))
            np.add.register(cls, extend.Dense)(signature := lambda a, b: None)
            extend.rule(cls, np.sin, np.sum)(rule := lambda call: None)
        plain_calls("Plain call, 200 types", {"jnp": jnp})
        x, y = cls(), jnp.ones(1)
        times = race(
            {
                "signature": lambda: np.add(x, y),
                "rule": lambda: np.sin(x),
                "rule, with a keyword": lambda: np.sum(x, axis=0),
                "rule, with a tuple": lambda: np.sum(x, (0, 1)),
                "direct": lambda: signature(x, y) or rule(x),
            },
            31,
        )
        direct = times.pop("direct") / 2
        for name, time in times.items():
            print(f"Dispatch to a {name}, 200 types: adds {spell(time - direct)} (target 3 µs)")
    runs = [subprocess.check_output([sys.executable, "-c", _IMPORT]).split() for _ in range(7)]
    theirs, ours = (statistics.median(map(float, times)) for times in zip(*runs, strict=True))
    print(f"Import adds {spell(ours)} to the {spell(theirs)} of jax.numpy (target 100 ms)")
