"""Run the quickstart, the tests or the checks in an environment that this script makes.

It needs only Python 3.11 or later, and keeps an environment for each Python version in .venv.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = ROOT / ".venv" / sys.implementation.cache_tag

MAIN_JOB = """
import sys, numpy, zarr, big_trcm
assert big_trcm.__file__.startswith(sys.prefix), big_trcm.__file__
truth = big_trcm.open_array(sys.argv[1]).values.reshape(132, -1)
hidden = numpy.random.default_rng(0).random(truth.shape) < 0.2
zarr.create_array("in.zarr", data=numpy.where(hidden, numpy.nan, truth), overwrite=True)
filled = big_trcm.impute("in.zarr", out="filled.zarr", overwrite=True).filled.values
error = numpy.sqrt(numpy.mean((filled - truth)[hidden] ** 2))
print(f"RMSE {error:.3f}")
assert error < 0.5
"""


def run(*command: object, cwd: Path | None = ROOT) -> None:
    if code := subprocess.call([str(part) for part in command], cwd=cwd):
        sys.exit(code)


def programs_of(environment: Path) -> Path:
    programs = environment / ("Scripts" if os.name == "nt" else "bin")
    if not programs.exists():
        venv.create(environment, with_pip=True)
    return programs


def install(extras: str, *pins: str, environment: Path = ENVIRONMENT) -> Path:
    programs = programs_of(environment)
    print(f"Installing big_trcm[{extras}] into {environment.relative_to(ROOT)}", flush=True)
    # Most installed modules are never imported. Python compiles and keeps the others on first use.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    pip = (programs / "python", "-m", "pip", "install", "--quiet", "--no-compile")
    with tempfile.TemporaryDirectory() as name:
        constraints = Path(name, "constraints.txt")
        constraints.write_text("\n".join(pins))
        run(*pip, "--constraint", constraints, "--editable", f".[{extras}]")
    return programs


def lower_bounds() -> list[str]:
    """Pin each requirement of pyproject.toml that has a lower bound to that bound."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf8"))["project"]
    groups = (project["dependencies"], *project["optional-dependencies"].values())
    bounds = (re.match(r"([\w.-]+).*>=([\w.]+)", each) for group in groups for each in group)
    return [f"{bound[1]}=={bound[2]}" for bound in bounds if bound]


def run_tests(programs: Path, arguments: list[str]) -> None:
    # A process for each core, so BLAS gets one thread. Neighboring tests share compiled kernels
    # and fixtures, and work stealing keeps them in one process.
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    parallel = ("--numprocesses=logical", "--maxprocesses=4", "--dist=worksteal")
    run(programs / "python", "-m", "pytest", "-q", *parallel, *arguments)


def quickstart(arguments: list[str]) -> None:
    run(install("plot,netcdf") / "python", ROOT / "examples/quickstart.py", *arguments, cwd=None)


def test(arguments: list[str]) -> None:
    run_tests(install("test"), arguments)


def oldest(arguments: list[str]) -> None:
    """Test on the oldest dependencies that are allowed. Their wheels need the oldest Python."""
    environment = ENVIRONMENT.with_name(f"{ENVIRONMENT.name}-oldest")
    run_tests(install("test", *lower_bounds(), environment=environment), arguments)


def lint(arguments: list[str]) -> None:
    programs = install("lint")
    run(programs / "ruff", "check", *arguments)
    run(programs / "ruff", "format", "--check", *arguments)
    run(programs / "mypy")
    run(programs / "lint-imports")


def package(arguments: list[str]) -> None:
    """Install a wheel, and then the last commit by its git URL, outside the checkout."""
    with tempfile.TemporaryDirectory() as name:
        outside = Path(name).resolve()
        python = programs_of(outside / "environment") / "python"
        pip = (python, "-m", "pip", "--quiet")
        run(*pip, "wheel", "--no-deps", "--wheel-dir", outside, ROOT)
        for source in (*outside.glob("*.whl"), f"git+{ROOT.as_uri()}"):
            print(f"Installing {source}", flush=True)
            run(*pip, "install", *arguments, source, cwd=outside)
            run(python, "-c", MAIN_JOB, ROOT / "examples/winds.zarr", cwd=outside)
            run(*pip, "uninstall", "--yes", "big_trcm")


if __name__ == "__main__":
    commands = {each.__name__: each for each in (quickstart, test, oldest, lint, package)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=commands)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the command")
    options = parser.parse_args()
    commands[options.command](options.arguments)
