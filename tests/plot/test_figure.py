"""Pictures show the right numbers under the right names, and read no more than they need."""

import dataclasses
import functools
import inspect
import sys

import dask.array as da
import matplotlib.pyplot as plt
import nibabel
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.text import Text
from numpy.testing import assert_allclose, assert_array_equal

import big_trcm as bt
from big_trcm.data.results import Plottable
from big_trcm.plot import draw, reading
from tests.samples import KINDS, autoregressive, hide, low_rank, operator_and_matrix, smooth_field

# Mathtext cannot parse this, and a legend would drop it.
ODD = "_$x^{$"
FIELD = xr.DataArray(
    smooth_field(6, 12),
    {
        "lat": ("lat", np.linspace(50, 0, 6), {"units": "degrees_north"}),
        "lon": np.arange(6) * 10.0,
        "time": pd.date_range("2000", periods=12, freq="MS"),
    },
    attrs={"units": ODD, "long_name": "wind"},
)
FRAME = pd.DataFrame(
    low_rank(40, 6, rank=2),
    pd.Index([f"{ODD}{n}" for n in range(40)], name=ODD),
    [f"{ODD}{name}" for name in "abcdef"],
)
Y, GROUPS = FRAME.sum(axis=1), [0, 1] * 3
ARRAY = np.random.default_rng(0).normal(size=(20, 3, 2))

MAKERS = {
    "SVD": lambda: bt.svd(FRAME, 3),
    "Tucker": lambda: bt.tucker(FIELD.rename(lon=ODD), 2),
    "CUR": lambda: bt.cur(FRAME, 2, 2),
    "Imputation": lambda: bt.impute(FIELD.copy(data=hide(FIELD.values)), std=True),
    "TRCM": lambda: made("Imputation").model,
    "Completion": lambda: bt.fraa(FRAME.where(~np.eye(40, 6, dtype=bool))),
    "ConditionalMean": lambda: made("TRCM").draw(FIELD.copy(data=hide(FIELD.values)), 2),
    "ArrayNormal": lambda: bt.fit_array_normal(
        xr.DataArray(ARRAY, dims=("n", ODD, "b")), replicates="n", method="gibbs", n_draws=300
    ),
    "ArrayPosterior": lambda: made("ArrayNormal").posterior,
    "Ratings": lambda: bt.generate_ratings((200, 60), 4000, rank=2).ratings,
    "SparseCovariance": lambda: bt.sparse_covariance(FRAME, 0.9, correlation=True),
    "GraphicalLasso": lambda: bt.graphical_lasso(data=FRAME, axis=1, alpha="ebic"),
    "GraphicalLassoPath": lambda: bt.graphical_lasso(FRAME.cov(), [0.1, 100, 0.5]),
    "SparsePath": lambda: bt.lars_path(FRAME, Y, cv=3),
    "RidgePath": lambda: bt.ridge_path(FRAME, Y),
    "NullCheck": lambda: bt.null_check(FRAME, GROUPS, method="t", n_relabellings=5),
    "IdentityTest": lambda: bt.identity_test(FRAME, "columns", n_simulations=19),
}


@functools.cache
def made(name):
    return MAKERS[name]()


@pytest.fixture(autouse=True)
def no_windows():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def panel(result, name, **options):
    return draw(result, name, **options).axes[0]


def texts(artist):
    return {text.get_text() for text in artist.findobj(Text)}


def colored(ax):
    return ax.collections[0].get_array().filled(np.nan)


def test_every_kind_of_result_is_tried_here():
    classes = {name: getattr(bt, name) for name in bt.__all__}
    kinds = {n for n, c in classes.items() if inspect.isclass(c) and issubclass(c, Plottable)}
    assert kinds - {"Plan"} == set(MAKERS)


def test_a_plan_shows_its_sizes():
    plan = bt.plan(bt.svd, FRAME, 2, memory="10MB")
    widths = [bar.get_width() for bar in panel(plan, "space").patches]
    assert widths == [10**7, plan.driver_bytes, plan.scratch_bytes, plan.output_bytes]


@pytest.mark.parametrize("name", MAKERS)
def test_it_has_a_short_repr_and_a_picture_that_leaves_the_style_alone(name):
    result, style = made(name), dict(plt.rcParams)
    assert repr(result).startswith(f"{name}(")
    assert len(repr(result)) < 160
    assert "\n" not in repr(result)
    figure = result.plot()
    figure.set_layout_engine("none")  # It would take most of the time.
    figure.draw_without_rendering()
    assert all(ax.has_data() and ax.get_title("left") for ax in figure.axes)
    assert dict(plt.rcParams) == style


def test_a_repr_admits_a_fit_that_stopped_short():
    assert repr(dataclasses.replace(made("SVD"), converged=False)).endswith("not converged)")


@pytest.mark.parametrize("kind", KINDS)
def test_an_operator_shows_its_correlations(kind):
    operator, matrix = operator_and_matrix(kind, 9)
    assert len(repr(operator)) < 50
    spreads, apart = np.sqrt(matrix.diagonal()), ~np.eye(9, dtype=bool)
    shown = panel(operator, "correlation").images[0].get_array()
    assert_allclose(shown[apart], (matrix / np.outer(spreads, spreads))[apart], atol=1e-12)


@pytest.mark.parametrize("dims", [("time", "lat", "lon"), ("lon", "time", "lat")])
def test_modes_are_maps_with_north_up(dims):
    result = bt.svd(FIELD.transpose(*dims), 2)
    ax = panel(result, "mode 2")
    assert_array_equal(colored(ax), result.u[..., 1].transpose("lat", "lon"))
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("lon", "lat (degrees_north)")
    assert not ax.yaxis_inverted()
    heights = [bar.get_height() for bar in panel(result, "scree").patches]
    assert_allclose(heights, 100 * result.explained_variance_ratio)


def test_a_tucker_map_is_the_pattern_of_a_mode_of_time():
    result = bt.tucker(FIELD, 3)
    pattern = result.reconstruct().values @ result.factors[2].values[:, 1]
    assert_allclose(colored(panel(result, "mode 2")), pattern / np.linalg.norm(pattern))


def test_stations_and_voxels_are_drawn_where_they_are(tmp_path):
    stations = bt.svd(FIELD.stack(cell=("lat", "lon")).T, 1)
    assert_array_equal(panel(stations, "mode 1").collections[0].get_offsets()[1], [10, 50])
    nibabel.Nifti1Image(FIELD.values[:4, None], np.eye(4)).to_filename(tmp_path / "bold.nii")
    voxels = bt.svd(bt.read_nifti(tmp_path / "bold.nii"), 1)
    assert_array_equal(colored(panel(voxels, "mode 1")), voxels.u.values.reshape(4, 6).T)


def test_filled_data_shows_the_slice_asked_for_with_its_units():
    done = made("Imputation")
    filled, std, held_out = done.plot(at={"time": -1}).axes
    assert_array_equal(colored(filled), done.filled[..., -1])
    assert_array_equal(colored(std), done.std[..., -1])
    assert {"Filled, time = 2000-12-01", f"wind ({ODD})"} <= texts(filled)
    assert held_out.get_ylabel() == f"RMSE ({ODD})"


@pytest.mark.parametrize(
    ("fit", "step"),
    [
        (lambda: bt.fit_trcm(hide(FRAME.values), rows="neighbors"), "round"),
        (lambda: bt.fit_trcm(hide(FRAME.values), rows="identity"), "iteration"),
        (lambda: bt.fit_trcm(hide(FRAME.values), method="marginal_em"), "penalty"),
        (lambda: bt.fit_trcm(made("Ratings")), "iteration"),
        (lambda: made("Completion"), "rank"),
    ],
)
def test_the_held_out_curve_passes_through_the_reported_error(fit, step, tmp_path):
    result = fit()
    ax = panel(result, "held-out")
    curve, chosen = (line.get_xydata() for line in ax.lines)
    assert (ax.get_xlabel(), len(curve) > 1) == (step, True)
    assert chosen[0, 1] == result.validation_rmse
    assert np.isclose(curve, chosen).all(axis=1).any()
    if step == "rank":
        result.save(tmp_path / "saved")
        assert bt.load(tmp_path / "saved").validation_curve.equals(result.validation_curve)


def test_graphs_show_every_edge_or_the_degrees_on_a_grid():
    fit = made("GraphicalLasso")
    ax = panel(fit, "graph")
    assert len(ax.collections[0].get_segments()) == fit.n_edges > 0
    assert set(FRAME.columns) <= texts(ax)
    strong = np.abs(np.corrcoef(FIELD.values.reshape(36, 12))) > 0.8
    shown = colored(panel(bt.sparse_covariance(FIELD, 0.8, correlation=True), "graph"))
    assert_array_equal(np.sort(shown, None), np.sort(strong.sum(axis=1) - 1))


def test_a_path_ends_at_its_coefficients_under_their_names():
    path = made("SparsePath")
    ax = panel(path, "path")
    ends = {line.get_color(): line.get_ydata()[-1] for line in ax.lines}
    shown = pd.Series({text.get_text(): ends[text.get_color()] for text in ax.texts})
    assert_allclose(shown[FRAME.columns], path.coefficients(0.0))


@pytest.mark.parametrize(
    "make",
    [
        lambda: bt.svd([[1.0, 2.0]], 1),
        lambda: bt.svd(np.zeros((3, 2)), 2),
        lambda: bt.tucker(ARRAY, 1),
        lambda: bt.sparse_covariance(FRAME, 1e9),
        lambda: bt.graphical_lasso(np.eye(3), [0.5]),
        lambda: bt.lars_path(FRAME, Y, gamma_min=1e9),
        lambda: bt.impute(np.ones((3, 2)), std=True),
        lambda: bt.fit_trcm(FIELD.values, dim=2, rows="identity", columns="identity"),
    ],
)
def test_results_with_little_to_show(make):
    assert all(ax.get_title("left") for ax in make().plot().axes)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("step", ["5min", "2h", "3D", "MS"])
def test_dates_get_ticks_whatever_their_span(step):
    frame = pd.DataFrame(low_rank(48, 3), pd.date_range("2000", periods=48, freq=step))
    assert 3 <= len(panel(bt.svd(frame, 1), "rows").get_xticks()) <= 10


def test_a_huge_lazy_result_is_read_in_part(monkeypatch):
    monkeypatch.setattr(reading, "MOST_READ", 2**20)
    read = []

    def chunk(block_info):
        read.append(block_info[None]["chunk-location"])
        return np.ones(block_info[None]["chunk-shape"])

    huge = da.map_blocks(
        chunk, chunks=((500,) * 4, (20,) * 100, (20,) * 100), meta=np.empty((0,) * 3)
    )
    done = bt.ConditionalMean(xr.DataArray(huge, dims=("time", "y", "x")), True, 1, 0.0, 1)
    ax = panel(done, "filled")
    assert 0 < len(read) * 500 * 20 * 20 <= 2**20
    assert ax.get_title("left").endswith("middle part")
    assert 900 < min(ax.get_xlim()) < max(ax.get_xlim()) < 1100


def test_it_draws_into_given_axes_and_opens_no_other_figure():
    figure, axes = plt.subplots(1, 3)
    assert made("SVD").plot(ax=axes[0]) is figure
    assert made("SVD").plot("columns", ax=axes[2:]) is figure
    assert [ax.has_data() for ax in axes] == [True, False, True]
    assert plt.get_fignums() == [figure.number]


@pytest.mark.parametrize(
    ("name", "panels", "options", "message"),
    [
        ("SVD", ["map"], {}, "Choose among .*scree"),
        ("SVD", [], {"color": "red"}, "takes ax= and modes="),
        ("SVD", [], {"modes": 0}, "whole number"),
        ("SVD", [], {"ax": 3}, "must be matplotlib Axes"),
        ("Imputation", [], {"at": {"depth": 0}}, "names the axis 'depth'"),
        ("Imputation", [], {"at": {"time": 12}}, "below 12"),
        ("Imputation", [], {"at": {"time": 0, "lat": 0}}, "leaves no map"),
    ],
)
def test_bad_options_are_refused_before_a_figure_opens(name, panels, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        made(name).plot(*panels, **options)
    assert not plt.get_fignums()


def test_without_matplotlib_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "big_trcm.plot")
    with pytest.raises(ImportError, match=r"big_trcm\[plot\]"):
        made("SVD").plot()


def test_the_table_of_tests_has_its_picture_and_is_still_a_data_frame(tmp_path):
    x = np.random.default_rng(0).normal(size=(100, 12))
    x[:5, ::2] += 5
    x[-1] = np.nan
    table = bt.row_tests(x, GROUPS * 2, method="t")
    null, fdr = table.plot(level=0.05).axes
    assert sum(bar.get_height() for bar in null.patches) == 99
    assert fdr.lines[1].get_xydata().tolist() == [[0.05, (table.q_value <= 0.05).sum()]]

    assert table.plot.scatter("effect", "p_value").get_xlabel() == "effect"
    assert len(table.plot(x="effect", y="p_value").lines) == 1
    assert len(table.plot("effect", "p_value").lines) == 1
    assert isinstance(table, pd.DataFrame)
    assert type(table[table.q_value < 0.05]) is pd.DataFrame
    assert table.to_csv() == pd.DataFrame(table).to_csv()
    table.to_parquet(tmp_path / "table.parquet")
    saved = pd.read_parquet(tmp_path / "table.parquet")
    assert saved.equals(table)
    assert texts(draw(saved, "fdr", level=0.05)) >= {fdr.lines[1].get_label()}


def test_a_fitted_null_says_how_wide_it_is():
    table = pd.DataFrame({"statistic": [1.0, -2], "p_value": [0.3, 0.05], "q_value": [0.3, 0.1]})
    assert panel(table, "null").get_xlabel() == "z-value"
    table.attrs["null_scale"] = 1.94
    assert "1.9 times as wide" in panel(table, "null").get_xlabel()


def test_correlations_that_are_all_high_still_differ_in_color():
    image = panel(bt.Dense(autoregressive(4, 0.98)), "correlation").images[0]
    assert_allclose(image.get_clim(), [0.98**3, 0.98])
