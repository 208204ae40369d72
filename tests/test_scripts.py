"""The quickstart and the benchmarks run, the latter at toy size."""

import contextlib
import importlib.util
import inspect
import re
import runpy
import site
import subprocess
import sys
from pathlib import Path

import distributed
import numpy as np
import pytest
import xarray as xr

import big_trcm as bt
from tests.samples import hide, smooth_field

ROOT = Path(__file__).parent.parent
BENCHMARKS = [
    path for path in sorted(ROOT.glob("benchmarks/*.py")) if "--toy" in path.read_text("utf8")
]


# A script is not held to the tests' rule that these warnings are errors.
pytestmark = pytest.mark.filterwarnings(
    "ignore::RuntimeWarning", "ignore::big_trcm.ConvergenceWarning"
)


@pytest.fixture
def output_of(worker_processes, tmp_path, monkeypatch, capfd):
    """Runs a script in this process and on the tests' cluster, since new ones take seconds."""

    def shared_cluster(**options):
        assert (options["host"], options["dashboard_address"]) == ("127.0.0.1", None)
        with distributed.Client(worker_processes) as client:
            client.run(site.addsitedir, str(ROOT / "benchmarks"))
        return contextlib.nullcontext(worker_processes)

    def run(script, *arguments):
        if script.parent.name == "examples":
            monkeypatch.setattr("distributed.LocalCluster", shared_cluster)
        monkeypatch.setattr(sys, "argv", [str(script), *arguments])
        runpy.run_path(str(script), run_name="__main__")
        return capfd.readouterr().out

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setattr("harness.LocalCluster", shared_cluster)
    return run


def test_quickstart_fills_the_winds(tmp_path):
    command = [sys.executable, ROOT / "examples/quickstart.py"]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert float(re.search(r"hidden cells: ([\d.]+)", printed)[1]) < 0.47
    assert xr.open_zarr(tmp_path / "quickstart-output/filled.zarr").uwnd.notnull().all()
    assert (tmp_path / "quickstart-output/filled.png").read_bytes().startswith(b"\x89PNG")


def test_quickstart_fills_a_given_store_and_keeps_its_data(output_of, tmp_path):
    x = xr.DataArray(hide(smooth_field(10, 12)), dims=("y", "x", "time"), name="v")
    x.to_zarr(tmp_path / "mine.zarr", consolidated=False)
    output_of(ROOT / "examples/quickstart.py", "mine.zarr")
    filled = xr.open_zarr(tmp_path / "quickstart-output/filled.zarr").v
    assert filled.notnull().all()
    np.testing.assert_array_equal(filled.where(x.notnull()), x)


@pytest.mark.parametrize("script", BENCHMARKS, ids=lambda path: path.stem)
def test_benchmark_prints_a_table(script, output_of):
    if "Cmfrec" in script.read_text("utf8") and not importlib.util.find_spec("cmfrec"):
        pytest.skip("Its peer comes with the benchmark extra, and needs a compiler.")
    printed = output_of(script, "--toy")
    assert re.search(r"\| --- .*\n\| .*\d", printed)
    if script.stem == "doors":
        functions = {name for name in bt.__all__ if inspect.isfunction(getattr(bt, name))}
        assert functions <= set(re.findall(r"^\| (\w+) \|", printed, re.MULTILINE))
    if script.stem == "sparse_covariance":  # Each route finds the very edges that numpy does.
        ours = [line for line in printed.splitlines() if line.startswith("| sparse_covariance")]
        assert [line.split("|")[5].strip() for line in ours] == ["0"] * 4
