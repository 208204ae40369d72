"""The rows of `doors.py` for regression paths."""

from functools import partial

import numpy as np
import regression_speed
import sklearn.linear_model
from doors_problems import Peer, Problem, Setup, Timed, of_array, single


def _design(shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray, np.random.Generator]:
    """Centered predictors of unit length, which every peer takes as they are, and their signal."""
    rng = np.random.default_rng(3)
    x = rng.standard_normal(shape)
    x -= x.mean(axis=0)
    x /= np.linalg.norm(x, axis=0)
    return x, regression_speed.signal(x, rng), rng


def lars_path(setup: Setup) -> Problem:
    shape, steps, chunking = setup.pick(
        ((20, 40), 10, "rows"), ((150, 1200), 500, "columns"), ((400, 80_000), 100, "rows")
    )
    x, signal, rng = _design(shape)
    y = signal + 2 * rng.normal(size=len(x))
    y -= y.mean()

    def by_sklearn() -> np.ndarray:
        return sklearn.linear_model.lars_path(x, y, method="lasso", max_iter=steps)[2].T

    def error(path: object) -> float:
        """Halfway along, how far the active correlations are from being the largest."""
        coef = path[path.shape[0] // 2]
        coef = coef if isinstance(coef, np.ndarray) else coef.toarray().ravel()
        pulls = np.abs((y - x @ coef) @ x)
        return 1 - pulls[np.abs(coef) > 1e-12].min() / pulls.max()

    return Problem(
        "lars_path",
        **of_array(setup, x, chunking),
        arguments=(y,),
        options={"method": "lasso", "max_iter": steps},
        answer=lambda path: path.coef,
        error=error,
        tolerance=1e-8,
        peers=[single("scikit-learn", by_sklearn)],
    )


def dglars_path(setup: Setup) -> Problem:
    shape, most, chunking = setup.pick(
        ((30, 40), 4, "rows"), ((120, 2000), 25, "tiles"), ((400, 50_000), 60, "shards")
    )
    x, signal, rng = _design(shape)
    y = (signal > rng.logistic(size=len(x))).astype(float)

    def in_r() -> Peer:
        """A path to as many variables. It is another estimator, so errors are not compared."""
        run = partial(regression_speed.glmnet, x, y, most, setup.folder)
        yield "glmnet, default grid", lambda: Timed(run()[0][0], None)

    return Problem(
        "dglars_path",
        **of_array(setup, x, chunking),
        arguments=(y, "binomial"),
        options={"max_variables": most},
        peers=[in_r()] if "glmnet" in setup.rscripts else [],
    )


def ridge_path(setup: Setup) -> Problem:
    shape, chunking = setup.pick(((30, 25), "rows"), ((900, 120), "rows"), ((500, 30_000), "tiles"))
    x, signal, rng = _design(shape)
    y, penalties = signal + 2 * rng.normal(size=len(x)), np.geomspace(1e3, 1e-2, 50)
    y -= y.mean()

    def by_sklearn() -> tuple[float, np.ndarray]:
        model = sklearn.linear_model.RidgeCV(penalties).fit(x, y)
        return model.alpha_, model.coef_

    def chosen(path: object) -> tuple[float, np.ndarray]:
        return path.select("cv"), path.coefficients("cv").to_numpy()

    def error(fit: tuple[float, np.ndarray]) -> float:
        """The gradient at the chosen penalty."""
        penalty, coef = fit
        return np.abs((y - x @ coef) @ x - penalty * coef).max() / np.abs(y @ x).max()

    return Problem(
        "ridge_path",
        **of_array(setup, x, chunking),
        arguments=(y,),
        options={"gamma": penalties},
        answer=chosen,
        error=error,
        tolerance=1e-8,
        peers=[single("scikit-learn RidgeCV", by_sklearn)],
        operations=2 * x.size * min(shape),
    )


JOBS = [lars_path, dglars_path, ridge_path]
