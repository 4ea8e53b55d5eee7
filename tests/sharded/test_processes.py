"""Several real processes, on the loopback address."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import numpy
import pytest

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "distributed_diffusion.py"


def outputs(commands, devices):
    """What each process prints. ``{address}`` in a command is a free one."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environment["XLA_FLAGS"] += f" --xla_force_host_platform_device_count={devices}"
    del environment["JAX_COMPILATION_CACHE_DIR"]
    workers = [
        subprocess.Popen(
            [sys.executable, *(str(x).format(address=address) for x in command)],
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        for command in commands
    ]
    try:
        printed = [worker.communicate(timeout=300)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0] * len(workers)
    return printed


def test_the_example_gives_what_one_device_does():
    def figures(text):
        return [float(x) for x in re.findall(r"-?\d+\.\d+", text.partition("Mean heat")[2])]

    start = [EXAMPLE, "--side", 12, "--address", "{address}"]
    together = outputs([[*start, "--processes", 2, "--process", i] for i in range(2)], devices=2)
    heat, steepness, along_k = figures(*outputs([start], devices=1))
    numpy.testing.assert_allclose(along_k, -heat, 1e-3)  # twice the conductivity halves the heat
    for printed in together:
        numpy.testing.assert_allclose(figures(printed), [heat, steepness, along_k], 1e-3)


@pytest.mark.extra("pyamg")
def test_uneven_shares_and_bad_input():
    worker = Path(__file__).with_name("worker.py")
    printed = outputs([[worker, "{address}", i] for i in range(3)], devices=2)
    assert all(text.endswith("passed\n") for text in printed)
