"""Set up .venv with nothing but Python, and run something in it.

python run.py example [IMAGE] [OPTIONS]   denoise a picture
python run.py tests [PYTEST OPTIONS]      run the tests

Set VENV to use another folder.
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
KERNELS = ROOT / "jnpdispatch" / "containers" / "sparse" / "kernels"
COMMANDS = {
    "example": ("examples", [str(ROOT / "docs" / "examples" / "tv_denoise.py")], None),
    "tests": ("tests", ["-m", "pytest"], ROOT),
}

# SCICO pins an older JAX than it needs.
WITHOUT_DEPENDENCIES = {"tests": "scico==0.0.7"}


def main() -> int:
    if sys.version_info < (3, 11):  # noqa: UP036  (this runs before anything has checked)
        sys.exit("jnpdispatch needs Python 3.11 or later.")
    if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS:
        sys.exit(__doc__)
    extra, arguments, directory = COMMANDS[sys.argv[1]]
    folder = Path(os.environ.get("VENV", ROOT / ".venv")).resolve()
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists():
        venv.create(folder, with_pip=True, symlinks=os.name != "nt")
    built_from = [ROOT / "pyproject.toml", ROOT / "hatch_build.py", *sorted(KERNELS.glob("csrc/*"))]
    stamp = folder / f"installed-{extra}"
    wanted = "\n".join([str(ROOT), *(path.read_text("utf-8") for path in built_from)])
    if (
        not (stamp.exists() and (KERNELS / "build.json").exists())
        or stamp.read_text("utf-8") != wanted
    ):
        print(f"Installing into {folder}. This takes about a minute, once.", flush=True)
        install = [python, "-m", "pip", "install", "--quiet", "--no-compile"]
        if subprocess.call([*install, "-e", f"{ROOT}[{extra}]"]):
            return 1
        bare = WITHOUT_DEPENDENCIES.get(extra)
        if bare and subprocess.call([*install, "--no-deps", bare]):
            return 1
        stamp.write_text(wanted, "utf-8")
    # Compiling every module took half of the install, so Python does those that it imports.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    return subprocess.call([python, *arguments, *sys.argv[2:]], cwd=directory)


if __name__ == "__main__":
    sys.exit(main())
