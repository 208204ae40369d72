"""How to make one small sample of each kind of store."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import dask.array as da
import nibabel
import numpy as np
import scipy.sparse

import big_trcm as bt
from tests.saved import uses
from tests.saved.uses import covariates, cube, field, noise, ratings, table, with_gaps


@dataclass(frozen=True)
class Recipe:
    #: Writes a store at a path, and returns what `open` should give for it.
    write: Callable
    use: Callable[[Any], dict]
    open: Callable = bt.load


def saved(make, use):
    def write(path):
        result = make()
        result.save(path)
        return result

    return Recipe(write, use)


def _model(make=table, **options):
    return saved(lambda: bt.fit_trcm(make(), **options), uses.model)


def _gappy():
    return with_gaps(table())


def _with_an_empty_row():
    x = _gappy()
    x.iloc[3] = np.nan
    return x


def _response():
    return table().s0 - table().s3 + noise(24, start=700)


def _recommender(row, column):
    return bt.fit_trcm(bt.read_ratings(ratings(), row=row, column=column, value="stars"), rank=2)


def _ratings(**options):
    return bt.read_ratings(
        ratings(), row="gene", column="film", value="stars", time="when", **options
    )


def _graph(alpha, **options):
    return bt.graphical_lasso(data=table(), axis=1, correlation=True, alpha=alpha, **options)


def _streamed_covariance(path):
    return bt.sparse_covariance(table(), threshold=0.8, correlation=True, out=path)


def _error_bars(path):
    done = bt.impute(with_gaps(field()), std=True, out=path)
    return {"sst": done.filled, "sst_std": done.std}


def _read_nifti(path):
    volumes = noise(3, 4, 2, 6).astype("f4")
    affine = np.diag([2.0, 3, 2.5, 1])
    nibabel.Nifti1Image(volumes, affine).to_filename(path.with_name("run.nii"))
    return bt.read_nifti(path.with_name("run.nii"), volumes[..., 0] > -1, store=path, tr=2.0)


RECIPES = {
    "trcm-neighbors-l2": _model(_gappy, rows="neighbors", columns="l2"),
    "trcm-factor-diagonal": _model(_gappy, rows="factor", columns="diagonal", rank=2),
    "trcm-identity-autoregressive": _model(field, rows="identity", columns="autoregressive"),
    "trcm-closed-form": _model(rows="l2", columns="l2", penalty=1),
    "trcm-l1": _model(rows="l1", columns="l1", penalty=3),
    "trcm-empty-row": _model(_with_an_empty_row, method="ecm", penalty=1),
    "trcm-ratings": saved(lambda: _recommender("gene", "film"), uses.recommender),
    "trcm-ratings-wide": saved(lambda: _recommender("film", "gene"), uses.recommender),
    "imputation-std": saved(lambda: bt.impute(with_gaps(field()), std=True), uses.imputation),
    "imputation-draws": saved(
        lambda: bt.impute(_gappy(), method="one_step", penalty=1, draws=2), uses.imputation
    ),
    "conditional-mean-lazy": saved(
        lambda: bt.conditional_mean(
            da.from_array(_gappy().to_numpy(), 8), table().T.cov() + np.eye(24), np.eye(8)
        ),
        uses.filled,
    ),
    "completion": saved(lambda: bt.fraa(_gappy()), uses.completion),
    "completion-clusters": saved(lambda: bt.ifraa(_gappy(), 1, n_clusters=2), uses.completion),
    "svd-table": saved(lambda: bt.svd(table(), 2, center="columns", scale="columns"), uses.svd),
    "svd-field": saved(
        lambda: bt.svd(field().chunk(lat=2), 2, center="rows", row_weights=1 + abs(field().lat)),
        uses.svd,
    ),
    "svd-sparse": saved(
        lambda: bt.svd(scipy.sparse.csr_array(table().where(table() > 11, 0)), 2), uses.svd
    ),
    "tucker": saved(lambda: bt.tucker(field(), (2, 2, 2)), uses.tucker),
    "cur": saved(lambda: bt.cur(table(), 3, 2), uses.cur),
    "covariance-top-k": saved(
        lambda: bt.sparse_covariance(field(), top_k=2), uses.sparse_covariance
    ),
    "covariance-out": Recipe(_streamed_covariance, uses.sparse_covariance),
    "graph-selected": saved(lambda: _graph("ebic"), uses.graph),
    "graph-approximate": saved(lambda: _graph(0.2, max_exact=3), uses.graph),
    "graph-path": saved(lambda: _graph([0.8, 0.4]), uses.graphs),
    "lars": saved(lambda: bt.lars_path(table(), _response(), cv=3), uses.regression_path),
    "lars-without-samples": saved(
        lambda: bt.lars_path(table(), _response()).without_samples(), uses.path_without_samples
    ),
    "dglars": saved(
        lambda: bt.dglars_path(table(), _response() > 0, family="binomial", max_variables=3),
        uses.regression_path,
    ),
    "ridge": saved(
        lambda: bt.ridge_path(table(), _response(), gamma=[3, 1, 0.1]), uses.regression_path
    ),
    "array-normal": saved(
        lambda: bt.fit_array_normal(cube(), replicates="year", covariates=covariates()),
        uses.array_normal,
    ),
    "array-normal-posterior": saved(
        lambda: bt.fit_array_normal(
            with_gaps(cube()), replicates="year", method="gibbs", n_draws=80, burn_in=40
        ),
        uses.array_normal,
    ),
    "identity-test": saved(lambda: bt.identity_test(table(), "columns"), uses.identity_test),
    "null-check": saved(
        lambda: bt.null_check(table(60), [0, 1] * 4, n_relabellings=3), uses.null_check
    ),
    "ratings-store": Recipe(lambda path: _ratings(store=path), uses.stored_ratings),
    "ratings-saved": saved(_ratings, uses.stored_ratings),
    "out-table": Recipe(
        lambda path: bt.fraa(_gappy(), 2, out=path).filled, uses.array, bt.open_array
    ),
    "out-std": Recipe(_error_bars, dict, uses.error_bars),
    "nifti-store": Recipe(_read_nifti, uses.scan, bt.open_array),
}
