"""The climate and ratings examples, with and without a file."""

import re
import runpy
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import big_trcm as bt
from tests.samples import hide, smooth_field

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def printed(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    yield printed
    plt.close("all")


def figure(name, printed):
    return float(re.search(rf"{name}.*: ([\d.]+)", printed)[1])


def test_climate_recovers_the_first_eof_under_clouds(run):
    printed = run("climate.py")
    assert figure("first EOF", printed) > 0.98
    assert 85 < figure("90% intervals", printed) < 95
    assert Path("climate-output/eofs.png").read_bytes().startswith(b"\x89PNG")


def test_climate_takes_a_file_with_land_and_other_names(run):
    values = hide(smooth_field(6, 8))
    values[0, 0] = np.nan
    north = xr.Variable("Y", np.linspace(0, 75, 6), {"units": "degrees_north"})
    field = xr.DataArray(values, {"Y": north}, ("Y", "X", "step"), "v")
    field.to_zarr("mine.zarr", consolidated=False)
    run("climate.py", "mine.zarr", "--time", "step")
    eofs = bt.load("climate-output/eofs.zarr")
    assert eofs.u[..., 0].isnull().sum() == 1
    np.testing.assert_allclose(eofs.rows.weights[::6], np.cos(np.radians(north)))


def test_climate_finds_time_in_the_rows_of_stations(run):
    coords = {"time": pd.to_timedelta(range(12), "D"), "lat": ("station", np.linspace(0, 60, 8))}
    field = xr.DataArray(smooth_field(4, 12)[0].T.repeat(2, 1), coords, ("time", "station"), "v")
    field.to_zarr("mine.zarr", consolidated=False)
    run("climate.py", "mine.zarr")
    assert bt.load("climate-output/eofs.zarr").u.dims[0] == "station"


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["climate.py", "two.zarr"], "--variable 'u'"),
        (["climate.py", "two.zarr", "--variable", "u"], "Say with --time"),
        (["quickstart.py", "two.zarr"], "--variable='u'"),
        (["quickstart.py", "two.zarr", "--variable", "u", "--dim", "c"], "--dim"),
        (["trade.py", "absent.npz"], "No such file"),
        (["ratings.py", "mine.csv"], "Pass --row=, --column=, --value="),
    ],
)
def test_what_is_missing_is_asked_for_as_an_option(arguments, advice, run, capsys):
    field = ("a", "b"), np.ones((3, 4))
    xr.Dataset({"u": field, "v": field}).to_zarr("two.zarr", consolidated=False)
    Path("mine.csv").write_text("a,b,c,d\n1,2,3,4\n")
    with pytest.raises(SystemExit):
        run(*arguments)
    assert advice in capsys.readouterr().err


def test_ratings_predicts_better_than_the_mean(run):
    printed = run("ratings.py")
    assert figure("RMSE", printed) < 0.9 * figure("Spread", printed)
    assert "For a newcomer" in printed


def test_ratings_takes_a_file_with_other_names(run):
    rows, columns = np.nonzero(np.random.default_rng(0).random((40, 30)) < 0.5)
    table = pd.DataFrame({"a": rows, "b": [f"${n}$" for n in columns], "c": 1 + columns % 5})
    table.to_csv("mine.csv", index=False)
    printed = run("ratings.py", "mine.csv", "--row", "a", "--column", "1", "--value", "c")
    assert figure("RMSE", printed) < 0.3 * figure("Spread", printed)
