"""The example and the benchmarks run, the latter at toy size."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

from tests.samples import hide, smooth_field

ROOT = Path(__file__).parent.parent
BENCHMARKS = [
    path for path in sorted(ROOT.glob("benchmarks/*.py")) if "--toy" in path.read_text("utf8")
]


def output_of(script, *arguments, cwd):
    done = subprocess.run(
        [sys.executable, script, *arguments], cwd=cwd, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_quickstart_fills_the_winds(tmp_path):
    printed = output_of(ROOT / "examples/quickstart.py", cwd=tmp_path)
    assert float(re.search(r"hidden cells: ([\d.]+)", printed)[1]) < 0.47
    assert xr.open_zarr(tmp_path / "quickstart-output/filled.zarr").uwnd.notnull().all()
    assert (tmp_path / "quickstart-output/filled.png").read_bytes().startswith(b"\x89PNG")


def test_quickstart_fills_a_given_store_and_keeps_its_data(tmp_path):
    x = xr.DataArray(hide(smooth_field(10, 12)), dims=("y", "x", "time"), name="v")
    x.to_zarr(tmp_path / "mine.zarr", consolidated=False)
    output_of(ROOT / "examples/quickstart.py", "mine.zarr", cwd=tmp_path)
    filled = xr.open_zarr(tmp_path / "quickstart-output/filled.zarr").v
    assert filled.notnull().all()
    np.testing.assert_array_equal(filled.where(x.notnull()), x)


@pytest.mark.parametrize("script", BENCHMARKS, ids=lambda path: path.stem)
def test_benchmark_prints_a_table(script, tmp_path):
    if "Cmfrec" in script.read_text("utf8") and not importlib.util.find_spec("cmfrec"):
        pytest.skip("Its peer comes with the benchmark extra, and needs a compiler.")
    assert re.search(r"\| --- .*\n\| .*\d", output_of(script, "--toy", cwd=tmp_path))
