"""The rows of `doors.py` for decompositions, completion and covariances."""

from dataclasses import replace
from functools import cache, partial

import completion
import cur as cur_peers
import graphical_lasso as glasso_peers
import numpy as np
import sklearn.covariance
import sparse_covariance as covariance_peers
import svd as svd_peers
import tensorly
import tucker as tucker_peers
from doors_problems import MEMORY, Peer, Problem, Setup, Timed, ladder, of_array, single
from sklearn.cluster import KMeans
from sklearn.utils.extmath import randomized_svd

_RTOLS = (1e-2, 3e-3, 1e-3, 1e-4)


def _decaying(shape: tuple[int, int]) -> np.ndarray:
    rng = np.random.default_rng(3)
    patterns = rng.standard_normal((len(svd_peers.STRENGTHS), shape[1]), "f4")
    return svd_peers.signal_and_noise(rng, shape[0], patterns)


def svd(setup: Setup) -> Problem:
    shape, chunking = setup.pick(
        ((40, 90), "rows"), ((400, 1500), "rows"), ((8000, 8000), "shards")
    )
    x, rank = _decaying(shape), 15

    @cache
    def exact() -> np.ndarray:
        return randomized_svd(x, rank, n_oversamples=33, n_iter=6, random_state=1)[1]

    def by_sklearn(n_iter: int) -> tuple[np.ndarray, ...]:
        return randomized_svd(x, rank, n_iter=n_iter, random_state=0)

    return Problem(
        "svd",
        **of_array(setup, x, chunking),
        arguments=(rank,),
        answer=lambda result: (np.asarray(result.u), result.s),
        error=lambda answer: svd_peers.worst_error(answer[1], exact()),
        tolerance=1e-4,
        peers=[ladder("scikit-learn", by_sklearn, "n_iter", range(3, 10))],
        operations=4 * x.size * rank,
    )


def tucker(setup: Setup) -> Problem:
    shape, rank, chunking = setup.pick(
        ((12, 10, 8), (3, 2, 2), "tiles"),
        ((90, 40, 60), (8, 5, 6), "columns"),
        ((900, 150, 300), (25, 10, 15), "tiles"),
    )
    rng = np.random.default_rng(3)
    x = tensorly.tucker_to_tensor(tucker_peers.random_model(rng, shape, rank))
    x = np.ascontiguousarray(x + 0.3 * rng.standard_normal(shape, "f4"))

    def error(model: tuple) -> float:
        """The factors are orthonormal and the core is the projection, so norms are enough."""
        core = tensorly.tenalg.multi_mode_dot(x, [np.asarray(f) for f in model[1]], transpose=True)
        return float(np.sqrt(1 - np.vdot(core, core) / np.vdot(x, x)))

    def by_pyttb() -> Peer:
        import pyttb

        run = partial(tucker_peers.by_pyttb, pyttb.tensor(np.asfortranarray(x)), rank)
        yield from ladder("pyttb", run, "sweeps", range(4))

    by_tensorly = partial(tucker_peers.by_tensorly, x, rank, init="random", tol=0)
    return Problem(
        "tucker",
        **of_array(setup, x, chunking),
        arguments=(rank,),
        answer=lambda result: (result.core, result.factors),
        error=error,
        peers=[ladder("tensorly", by_tensorly, "n_iter_max", range(1, 6)), by_pyttb()],
        operations=8 * x.size * min(rank),
    )


def cur(setup: Setup) -> Problem:
    shape, chunking = setup.pick(((40, 30), "rows"), ((500, 500), "tiles"), ((1500, 8000), "rows"))
    x, rank = _decaying(shape).astype(float), 12
    return Problem(
        "cur",
        **of_array(setup, x, chunking),
        arguments=(rank, rank),
        answer=lambda result: [np.asarray(part) for part in (result.c, result.u, result.r)],
        error=lambda parts: np.linalg.norm(np.linalg.multi_dot(parts) - x) / np.linalg.norm(x),
        peers=[single("SciPy interpolative", cur_peers.interpolative, x, rank)],
        operations=8 * x.size * rank,
    )


def _completion(function: str, setup: Setup, truth: np.ndarray, chunking: str) -> Problem:
    rank = 6
    x = completion.hide(truth, 0.3)
    iterated = partial(completion.iterated, completion.truncated_svd, x, rank)
    return Problem(
        function,
        **of_array(setup, x, chunking),
        arguments=(rank,),
        answer=np.asarray,
        error=lambda filled: completion.rmse(filled, truth, x),
        peers=[ladder("iterated SVD", iterated, "rtol", _RTOLS)],
        operations=8 * x.size * rank,
    )


def fraa(setup: Setup) -> Problem:
    truth = completion.low_rank(setup.pick((60, 30), (700, 90), (20_000, 300)), 6, 0.3)
    return _completion("fraa", setup, truth, "columns")


def ifraa(setup: Setup) -> Problem:
    """Rows in three clusters, each of rank 2. We search for their number; the peer has none."""
    rng = np.random.default_rng(3)
    n_rows, n_columns = setup.pick((60, 30), (700, 90), (8000, 200))
    scores = rng.normal(size=(n_rows, 6)) * (np.arange(6) // 2 == rng.integers(3, size=(n_rows, 1)))
    truth = scores @ rng.normal(size=(6, n_columns)) + 0.3 * rng.normal(size=(n_rows, n_columns))
    return _completion("ifraa", setup, truth, "shards")


def ifraa_given(setup: Setup) -> Problem:
    """Three clusters that lie apart, each of rank 6. Their number is given, also to a peer."""
    rng = np.random.default_rng(3)
    n_rows, n_columns = setup.pick((120, 30), (700, 90), (8000, 200))
    scores = rng.normal(size=(n_rows, 18)) + 5 * (np.arange(18) % 6 == 0)
    scores *= np.arange(18) // 6 == rng.integers(3, size=(n_rows, 1))
    truth = scores @ rng.normal(size=(18, n_columns)) + 0.3 * rng.normal(size=(n_rows, n_columns))
    problem = _completion("ifraa", setup, truth, "tiles")
    x = problem.doors[MEMORY].source
    iterated = partial(completion.iterated, completion.truncated_svd)

    def clustered(rtol: float) -> np.ndarray:
        filled = iterated(x, 6)
        labels = KMeans(3, random_state=0).fit_predict(filled)
        for label in range(3):
            filled[labels == label] = iterated(x[labels == label], 6, rtol)
        return filled

    peers = [
        ladder("iterated SVD", partial(iterated, x, 18), "rtol", _RTOLS),
        ladder("iterated SVD in k-means clusters", clustered, "rtol", _RTOLS),
    ]
    return replace(problem, arguments=(6, 3), peers=peers)


def sparse_covariance(setup: Setup) -> Problem:
    shape, chunking = setup.pick(
        ((200, 90), "rows"), ((1500, 250), "tiles"), ((18_000, 600), "columns")
    )
    x, threshold = covariance_peers.modules(*shape), 0.4
    truth = covariance_peers.tile_loop(x.astype(float), threshold)
    return Problem(
        "sparse_covariance",
        **of_array(setup, x, chunking),
        arguments=(threshold,),
        options={"correlation": True},
        answer=lambda result: result.matrix,
        error=lambda matrix: (matrix.astype(bool) != truth.astype(bool)).nnz / truth.nnz,
        tolerance=1e-4,
        peers=[single("numpy tile loop", covariance_peers.tile_loop, x, threshold)],
        operations=len(x) * x.size,
    )


def graphical_lasso(setup: Setup) -> Problem:
    shape, chunking = setup.pick(((30, 60), "rows"), ((300, 120), "rows"), ((2000, 150), "shards"))
    x, alpha = covariance_peers.modules(*shape).astype(float), 0.35
    s = np.corrcoef(x)

    def in_r(thr: float) -> Timed:
        forming, _ = glasso_peers.timed(partial(np.corrcoef, x), 2)
        run = glasso_peers.in_r(program, "glassoFast", s, alpha, thr, setup.pick(1, 3, 1))
        if isinstance(run, str):
            raise TimeoutError
        return Timed(forming + run[0], run[1])

    def by_sklearn(tol: float) -> np.ndarray:
        shifted = np.corrcoef(x) + alpha * np.eye(len(x))
        return sklearn.covariance.graphical_lasso(shifted, alpha, tol=tol, enet_tol=tol / 10)[1]

    def error(precision: object) -> float:
        dense = precision if isinstance(precision, np.ndarray) else precision.toarray()
        return glasso_peers.residual(dense, s, alpha)

    peers = [ladder("scikit-learn", by_sklearn, "tol", (1e-4, 1e-6))]
    if program := setup.rscripts.get("glassoFast"):
        peers.append(ladder("glassoFast", in_r, "thr", (1e-4, 1e-6)))
    return Problem(
        "graphical_lasso",
        **of_array(setup, x, chunking),
        keyword="data",
        options={"alpha": alpha, "correlation": True},
        answer=lambda result: result.precision,
        error=error,
        tolerance=1e-5,
        peers=peers,
        operations=len(x) * x.size,
    )


JOBS = [svd, sparse_covariance, graphical_lasso, tucker, cur, fraa, ifraa, ifraa_given]
