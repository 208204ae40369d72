"""What is asked of each kind of result, and the data that it is asked about.

Earlier samples hold the answers, so a question may be added but not changed or removed.
"""

import tempfile
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import xarray as xr

import big_trcm as bt


def noise(*shape, start=0):
    """Not from a random generator, whose stream numpy may change."""
    steps = np.arange(start, start + np.prod(shape), dtype=np.int64)
    return ((steps**2 * 7919 + steps * 104_729) % 1009 / 291.0 - 1.73).reshape(shape)


def with_gaps(x, start=0):
    return x.where(noise(*x.shape, start=500 + start) < 1.4)


def table(n_rows=24, n_columns=8, start=0):
    values = noise(n_rows, 2, start=start) @ noise(2, n_columns, start=99) + 10
    values += 0.3 * noise(n_rows, n_columns, start=start + 200)
    rows = pd.Index([f"gene {start + number}" for number in range(n_rows)], name="gene")
    return pd.DataFrame(values, rows, [f"s{number}" for number in range(n_columns)])


def field():
    coords = {
        "time": pd.date_range("2001-01-01", periods=10, freq="MS", unit="ns"),
        "lat": ("lat", [-10.0, 0, 10], {"units": "degrees_north"}),
        "lon": [0.0, 20, 40, 60],
    }
    values = table(12, 10).to_numpy().T.reshape(10, 3, 4)
    return xr.DataArray(values, coords, list(coords), "sst", {"units": "K"})


def cube():
    return xr.DataArray(noise(30, 3, 4).cumsum(axis=2), dims=("year", "exporter", "good"))


def covariates():
    return pd.DataFrame({"trend": np.arange(30.0)})


def ratings():
    stars = (table(30, 12) - 7).round().clip(1, 5).rename_axis(columns="film")
    frame = with_gaps(stars).melt(value_name="stars", ignore_index=False).dropna().reset_index()
    return frame.assign(when=pd.date_range("2020-01-01", periods=len(frame), unit="s"))


def _fields(result, names):
    return {name: getattr(result, name) for name in names.split()}


def _operator(covariance):
    rhs = noise(covariance.size, 1)
    products = covariance.matmul(rhs), covariance.solve(rhs), covariance.whiten(rhs)
    return np.r_[np.ravel(products), covariance.log_determinant()]


def model(fit):
    x = with_gaps(field() if len(fit.shape) == 3 else table(), start=1)
    answers = _fields(fit, "rows columns row_mean column_mean row_labels validation_rmse") | {
        "row_covariance": _operator(fit.row_covariance),
        "column_covariance": _operator(fit.column_covariance),
        "impute": fit.impute(x, rtol=1e-10).filled,
        "log_likelihood": fit.log_likelihood(x),
        "sphere": fit.sphere(x),
        "sample": np.isfinite(fit.sample()),
        "validation_curve": fit.validation_curve,
    }
    if x.ndim == 2:
        answers["new rows"] = fit.impute(with_gaps(table(3, start=50))).filled
        answers["new columns"] = fit.impute(x.iloc[:, :2].add_prefix("new ")).filled
    return answers


def imputation(done):
    return model(done.model) | _fields(done, "filled std draws n_filled empty_rows")


def filled(done):
    return _fields(done, "filled converged n_iter") | {"as an array": np.asarray(done)}


def completion(done):
    return filled(done) | _fields(done, "rank n_clusters clusters validation_rmse")


def recommender(fit):
    rows, columns = fit.row_labels, fit.column_labels
    return {
        "predict": fit.predict([rows[0], rows[5], "nobody"], columns[[1, 2, 3]]),
        "recommend": fit.recommend(rows[1], k=2),
        "new row": fit.recommend({columns[0]: 5.0, columns[3]: 1.0}, k=3),
        "similar_columns": fit.similar_columns(columns[0], k=3),
    }


def stored_ratings(stored):
    earlier, later = stored.split_by_time(share=0.25)
    return {"all": stored.to_frame(), "earlier": earlier.n_ratings, "later": later.to_frame()}


def svd(factors):
    new = field() + 1 if len(factors.axes) == 3 else table(start=50)
    return _fields(factors, "u s vt explained_variance_ratio") | {
        "reconstruct": factors.reconstruct(),
        "transform": factors.transform(new, new="columns" if new.ndim == 3 else "rows"),
    }


def tucker(fit):
    answers = {"reconstruct": fit.reconstruct(), "factor": fit.factors[0]}
    return answers | _fields(fit, "core rank relative_error")


def cur(fit):
    return _fields(fit, "c u r row_labels column_labels") | {"reconstruct": fit.reconstruct()}


def sparse_covariance(found):
    return _fields(found, "matrix labels n_edges threshold top_k")


def graph(fit):
    answers = {"edges": fit.edges(), "covariance": _operator(fit.covariance)}
    return answers | _fields(fit, "alpha precision components is_approximate selection")


def graphs(path):
    return {"alphas": path.alphas} | graph(path.fits[-1])


def regression_path(path):
    between = (path.gamma[1] + path.gamma[2]) / 2
    return _fields(path, "gamma coef intercept deviance cv") | {
        "select": path.select("aic"),
        "coefficients": path.coefficients(between),
        "predict": path.predict(table(3, start=50), between),
    }


def path_without_samples(path):
    return {"coef": path.coef, "predict": path.predict(table(3, start=50), path.gamma[2])}


def array_normal(fit):
    options = {} if fit.covariates is None else {"covariates": covariates()}
    answers = _fields(fit, "variance mean structures") | {
        "correlation": fit.correlation("good"),
        "impute": fit.impute(with_gaps(cube()), **options).filled,
        "log_likelihood": fit.log_likelihood(cube(), **options),
    }
    return answers | (_fields(fit.posterior, "filled std r_hat") if fit.posterior else {})


def identity_test(test):
    return _fields(test, "side p_value n_lines") | test.p_values


def null_check(check):
    return _fields(check, "level error_rate std_error rejection_rate n_discoveries")


def array(x):
    return {"array": x, "singular values": bt.svd(x, 2).s}


def scan(x):
    with tempfile.TemporaryDirectory() as folder:
        bt.write_nifti(x.values[:, 0], Path(folder, "first.nii.gz"), like=x)
        image = nibabel.load(Path(folder, "first.nii.gz"))
        return array(x) | {"image": image.get_fdata(), "affine": image.affine}


def error_bars(path):
    return {name: bt.open_array(path, name) for name in ("sst", "sst_std")}
