"""Compiles the native sparse kernels while the package is built. Without them it still installs.

``CXX`` names the compiler, and ``CXXFLAGS`` adds to its flags.
"""

import hashlib
import importlib.metadata
import json
import os
import shlex
import subprocess
import sysconfig
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import packaging.tags
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

KERNELS = "jnpdispatch/containers/sparse/kernels"
LIBRARY, RECORD = "libkernels.so", "build.json"
FLAGS = ["-std=c++17", "-O3", "-DNDEBUG", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden"]


def compile_library(sources: Path, folder: Path) -> dict[str, str]:
    """What ``kernels/library.py`` must know: what this was built from, or why it was not."""
    try:
        jaxlib = importlib.metadata.distribution("jaxlib")
    except importlib.metadata.PackageNotFoundError:
        return {"problem": "the build had no jaxlib, whose headers they need"}
    compiler = [
        *shlex.split(os.environ.get("CXX") or "c++"),
        *FLAGS,
        *shlex.split(os.environ.get("CXXFLAGS", "")),
    ]
    texts = [path.read_bytes() for path in sorted(sources.glob("*.[ch]*"))]
    record = {
        "jaxlib": jaxlib.version,
        "sources": hashlib.sha256(b"".join(texts)).hexdigest(),
        "compiler": shlex.join([sysconfig.get_platform(), *compiler]),
    }
    library, last = folder / LIBRARY, folder / RECORD
    if library.exists() and last.exists() and last.read_text() == json.dumps(record):
        return record  # an editable install into another environment has built it
    library.unlink(missing_ok=True)  # a running process may have it mapped
    last.unlink(missing_ok=True)
    headers = str(jaxlib.locate_file("jaxlib/include"))
    command = [*compiler, "-isystem", headers, "library.cc", "-o", str(library)]
    try:
        done = subprocess.run(command, cwd=sources, capture_output=True, errors="replace")
    except OSError:
        return {"problem": f"the build found no C++ compiler ({command[0]})"}
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line] or [done.stderr]
        return {"problem": f"{command[0]} could not compile them ({errors[0].strip()[:500]})"}
    return record


def wheel_platform(supported: Iterable[str]) -> str:
    """The first tag that pip takes here, but for those that promise other Linux systems too."""
    return next(tag for tag in supported if not tag.startswith(("manylinux", "musllinux")))


class NativeKernels(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.scratch = tempfile.TemporaryDirectory()
        kernels = Path(self.root, KERNELS)
        folder = kernels if version == "editable" else Path(self.scratch.name)
        record = compile_library(kernels / "csrc", folder)
        (folder / RECORD).write_text(json.dumps(record))
        if "problem" in record:
            self.app.display_warning(f"Leaving out the native kernels: {record['problem']}")
        if version == "editable":
            return
        for made in folder.iterdir():
            build_data["force_include"][str(made)] = f"{KERNELS}/{made.name}"
        if "problem" not in record:  # the library suits any Python on this platform
            platform = wheel_platform(packaging.tags.platform_tags())
            build_data.update(pure_python=False, tag=f"py3-none-{platform}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()
