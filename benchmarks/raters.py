"""The peers of the ratings model, and the ratings that they are compared on.

Every rater takes training and test frames with the columns ``row``, ``column`` and ``value``. It
returns the seconds of its fit alone, after the data is in its own form, and its predictions.
"""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse
from harness import timed
from threadpoolctl import threadpool_limits

import big_trcm as bt


def movielens(folder: Path) -> pd.DataFrame:
    """MovieLens' small set (GroupLens; Harper and Konstan 2015), in file order."""
    frame = pd.read_csv(folder / "movielens_small/ratings.csv", usecols=range(3))
    return frame.set_axis(["row", "column", "value"], axis=1)


def generated(shape: tuple[int, int], n_ratings: int) -> pd.DataFrame:
    return bt.generate_ratings(shape, n_ratings).ratings.without_times().to_frame()


def split(frame: pd.DataFrame, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    held = np.random.default_rng(seed).random(len(frame)) < 0.1
    return frame[~held], frame[held]


def rmse(predictions, test: pd.DataFrame) -> float:
    return float(np.sqrt(np.mean((np.asarray(predictions, float) - test.value.to_numpy()) ** 2)))


class Ours:
    def __init__(self, train: pd.DataFrame, test: pd.DataFrame) -> None:
        self.ratings, self.test = bt.read_ratings(train), test

    def __call__(self, repeats: int = 1, **settings) -> tuple[float, np.ndarray]:
        with warnings.catch_warnings():
            if "max_iter" in settings:
                warnings.simplefilter("ignore", bt.ConvergenceWarning)
            seconds, self.model = timed(lambda: bt.fit_trcm(self.ratings, **settings), repeats)
        self.answers = self.model.predict(self.test.row, self.test.column)
        return seconds, self.answers.prediction.to_numpy()

    def coverage(self) -> float:
        """The share of the test ratings within their 90% intervals."""
        errors = (self.answers.prediction - self.test.value).abs()
        return float((errors <= 1.645 * self.answers["std"]).mean())


class Cmfrec:
    """Alternating least squares with biases, in float32, by conjugate gradients."""

    def __init__(self, train: pd.DataFrame, test: pd.DataFrame) -> None:
        (rows, row_ids), (columns, column_ids) = pd.factorize(train.row), pd.factorize(train.column)
        entries = train.value.to_numpy(np.float32), (rows.astype("i4"), columns.astype("i4"))
        self.matrix = scipy.sparse.coo_matrix(entries)
        self.rows, self.columns = row_ids.get_indexer(test.row), column_ids.get_indexer(test.column)

    def __call__(self, repeats: int = 1, **settings) -> tuple[float, np.ndarray]:
        import cmfrec

        fastest = {"use_float": True, "finalize_chol": False, "precompute_for_predictions": False}
        model = cmfrec.CMF(verbose=False, **fastest | settings)
        # Its own threads each call BLAS on short vectors.
        with threadpool_limits(1, "blas"):
            seconds, _ = timed(lambda: model.fit(self.matrix), repeats)
        # An unknown id, which is -1, finds a line of zeros.
        a, b = (np.pad(factor, [(0, 1), (0, 0)]) for factor in (model.A_, model.B_))
        biases = np.append(model.user_bias_, 0)[self.rows]
        biases += np.append(model.item_bias_, 0)[self.columns]
        predictions = model.glob_mean_ + biases + np.vecdot(a[self.rows], b[self.columns])
        return seconds, predictions.clip(self.matrix.data.min(), self.matrix.data.max())


def svdpp(train: pd.DataFrame, test: pd.DataFrame, **settings) -> tuple[float, np.ndarray]:
    """Surprise's SVD++, which has one thread, with its cache of ratings switched on."""
    import surprise

    reader = surprise.Reader(rating_scale=(train.value.min(), train.value.max()))
    data = surprise.Dataset.load_from_df(train, reader).build_full_trainset()
    model = surprise.SVDpp(cache_ratings=True, random_state=0, **settings)
    seconds, _ = timed(lambda: model.fit(data))
    pairs = zip(test.row, test.column, strict=True)
    return seconds, np.array([model.predict(*pair).est for pair in pairs])
