"""Time `sparse_covariance` against a numpy block loop, `da.corrcoef` and the BLAS rate.

Every method finds the correlations above a threshold between the rows of the same matrix and
returns them as a symmetric CSR array. The edges of each are checked against float64.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import dask.array as da
import numpy as np
import scipy.sparse
import xarray as xr
from dask.system import CPU_COUNT
from harness import cluster, row, table, timed

from big_trcm import sparse_covariance

Method = Callable[[], scipy.sparse.csr_array]


def modules(n_rows: int, n_columns: int) -> np.ndarray:
    """Rows in shuffled modules of about 100, whose correlations spread from 0.1 to 0.6."""
    rng = np.random.default_rng(0)
    signals = rng.normal(size=(max(n_rows // 100, 2), n_columns))
    shared = rng.uniform(0.3, 1.2, (n_rows, 1)) * rng.choice(signals, n_rows)
    return (10 + shared + rng.normal(size=shared.shape)).astype(np.float32)


def block_loop(
    x: np.ndarray, threshold: float, dtype: type = np.float32, block: int = 1000
) -> scipy.sparse.csr_array:
    """What a careful user writes: standardize once, then multiply the upper triangle by blocks."""
    z = x.astype(dtype)
    z -= z.mean(axis=1, keepdims=True)
    z /= np.linalg.norm(z, axis=1, keepdims=True)
    found = []
    for start in range(0, len(z), block):
        product = z[start : start + block] @ z[start:].T
        i, j = np.nonzero(np.abs(product) > threshold)
        i, j = i[i < j], j[i < j]
        found.append((product[i, j], i + start, j + start))
    return symmetric(found, len(z))


def tile_loop(x: np.ndarray, threshold: float, tile: int = 1500) -> scipy.sparse.csr_array:
    """The same after profiling: square tiles that stay in cache, and a flat search of the mask."""
    z = x - x.mean(axis=1, keepdims=True)
    z /= np.linalg.norm(z, axis=1, keepdims=True)
    found = []
    for top in range(0, len(z), tile):
        for left in range(top, len(z), tile):
            product = z[top : top + tile] @ z[left : left + tile].T
            i, j = np.divmod(np.flatnonzero(np.abs(product) > threshold), product.shape[1])
            upper = i + top < j + left
            found.append((product[i, j][upper], i[upper] + top, j[upper] + left))
    return symmetric(found, len(z))


def symmetric(found: list[tuple[np.ndarray, ...]], n: int) -> scipy.sparse.csr_array:
    values, rows, columns = map(np.concatenate, zip(*found, strict=True))
    upper = scipy.sparse.csr_array((values, (rows, columns)), shape=(n, n))
    return upper + upper.T + scipy.sparse.eye_array(n, format="csr")


def dask_corrcoef(x: np.ndarray, threshold: float) -> scipy.sparse.csr_array:
    """Blocks of `da.corrcoef` are thresholded as they come, so the dense matrix is never held."""
    correlations = da.corrcoef(da.from_array(x, chunks=(2000, -1)))
    blocks = correlations.map_blocks(sparse_block, threshold, meta=np.empty((0, 0)))
    grid = blocks.to_delayed()
    computed = np.empty(grid.size, object)
    computed[:] = da.compute(*grid.ravel())
    return scipy.sparse.block_array(computed.reshape(grid.shape), format="csr")


def sparse_block(block: np.ndarray, threshold: float) -> scipy.sparse.coo_array:
    pairs = np.divmod(np.flatnonzero(np.abs(block) > threshold), block.shape[1])
    return scipy.sparse.coo_array((block[pairs], pairs), shape=block.shape)


def ours(x: object, threshold: float) -> scipy.sparse.csr_array:
    return sparse_covariance(x, threshold, correlation=True).matrix


def blas_rate(size: int) -> float:
    """Operations a second in a square float32 product on all cores, at best."""
    a, b, out = np.random.default_rng(0).normal(size=(3, size, size)).astype(np.float32)
    return 2 * size**3 / timed(partial(np.matmul, a, b, out=out), 5)[0]


def methods(x: np.ndarray, threshold: float, store: Path) -> Iterator[tuple[str, Method]]:
    labelled = xr.DataArray(x, {"gene": np.arange(len(x))}, ("gene", "sample"), name="x")
    labelled.chunk(gene=5000).to_zarr(store, consolidated=False)
    yield "sparse_covariance, numpy", partial(ours, x, threshold)
    yield "sparse_covariance, xarray", partial(ours, labelled, threshold)
    yield "sparse_covariance, Zarr on threads", partial(ours, store, threshold)
    yield "numpy block loop", partial(block_loop, x, threshold)
    yield "numpy tile loop, tuned", partial(tile_loop, x, threshold)
    yield "da.corrcoef", partial(dask_corrcoef, x, threshold)
    with cluster(n_workers=CPU_COUNT):
        yield "sparse_covariance, Zarr on a cluster", partial(ours, store, threshold)


def report(shape: tuple[int, int], threshold: float, rate: float, repeats: int) -> None:
    x = modules(*shape)
    truth = block_loop(x, threshold, np.float64)
    n_edges = (truth.nnz - len(x)) // 2
    title = f"{shape[0]:,} × {shape[1]:,}: {n_edges:,} correlations above {threshold}"
    table(title, "method", "seconds", "relative", "of BLAS rate", "wrong edges", "largest error")
    first = None
    with tempfile.TemporaryDirectory() as directory:
        for name, method in methods(x, threshold, Path(directory) / "x.zarr"):
            matrix = method()  # This also compiles the kernels and warms the caches.
            wrong = (matrix.astype(bool) != truth.astype(bool)).nnz // 2
            error = abs((matrix - truth) * (matrix * truth).astype(bool)).max()
            seconds = timed(method, repeats)[0]
            first = first or seconds
            share = len(x) * x.size / seconds / rate  # The upper triangle is all that is needed.
            row(name, seconds, f"{seconds / first:.1f}×", f"{share:.0%}", wrong, f"{error:.0e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="one small matrix, in seconds")
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000, 40_000])
    parser.add_argument("--columns", type=int, default=400)
    parser.add_argument("--threshold", type=float, default=0.3)
    parser.add_argument("--repeats", type=int, default=3, help="the best time is reported")
    args = parser.parse_args()
    rate = blas_rate(500 if args.toy else 4000)
    print(f"float32 BLAS on {CPU_COUNT} cores: {rate / 1e9:.0f} GFLOP/s")
    for n_rows in [600] if args.toy else args.rows:
        report((n_rows, args.columns), args.threshold, rate, 1 if args.toy else args.repeats)


if __name__ == "__main__":
    main()
