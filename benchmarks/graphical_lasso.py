"""Check `graphical_lasso` against R's glasso, time it against glassoFast and scikit-learn, and
run it on 200,000 variables from Zarr.

Every solver gets the same problem, with the diagonal penalized, and its residual is worked out
here from the precision matrix that it returns. R's times leave out starting R and moving data.
"""

import argparse
import multiprocessing
import shutil
import signal
import subprocess
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import sklearn.covariance
import xarray as xr
from dask.system import CPU_COUNT
from harness import row, table, timed, watched
from threadpoolctl import threadpool_limits

from big_trcm import graphical_lasso

# The seconds and the precision matrix, or why there are none.
Run = tuple[float, np.ndarray] | str

R_SECONDS = 60
# scikit-learn is stopped when it has taken this many times as long as we did.
PATIENCE = 25
R_PROGRAM = """
a <- commandArgs(TRUE); solver <- getExportedValue(a[1], a[1]); n <- as.integer(a[3])
s <- matrix(readBin(a[2], "double", n * n), n); best <- Inf
for (turn in seq_len(as.integer(a[6])))
  best <- min(best, system.time(fit <- solver(s, as.numeric(a[4]), thr = as.numeric(a[5])))[3])
writeBin(c(best, fit$wi), a[2])
"""


def find_r(package: str, programs: list[str]) -> str | None:
    """The first Rscript that has the package."""
    for program in filter(shutil.which, programs):
        command = [program, "-e", f"library({package})"]
        if subprocess.run(command, capture_output=True, timeout=R_SECONDS).returncode == 0:
            return program
    print(f"\nSkipping {package}: no Rscript has it. See --rscript.")
    return None


def in_r(
    program: str, package: str, s: np.ndarray, alpha: float, threshold: float, repeats: int = 1
) -> Run:
    with tempfile.TemporaryDirectory() as directory:
        script, numbers = Path(directory) / "solve.R", Path(directory) / "numbers"
        script.write_text(R_PROGRAM)
        ((s + s.T) / 2).tofile(numbers)
        arguments = map(str, (script, package, numbers, len(s), alpha, threshold, repeats))
        try:
            subprocess.run([program, *arguments], check=True, timeout=R_SECONDS)
        except subprocess.TimeoutExpired:
            return f"R was stopped at {R_SECONDS} s"
        found = np.fromfile(numbers)
    precision = found[1:].reshape(s.shape)
    return found[0], (precision + precision.T) / 2


def in_scikit_learn(s: np.ndarray, alpha: float, limit: float) -> Run:
    """At its better number of BLAS threads. Each try gets ``limit`` seconds."""

    def stop(*_: object) -> None:
        raise TimeoutError

    signal.signal(signal.SIGALRM, stop)
    solve = partial(sklearn.covariance.graphical_lasso, s + alpha * np.eye(len(s)), alpha)
    runs, failure = [], f"stopped at {limit:.3g}, over {PATIENCE}×"
    for threads in {1, CPU_COUNT}:
        with threadpool_limits(threads), warnings.catch_warnings(action="ignore"):
            try:
                signal.setitimer(signal.ITIMER_REAL, limit)
                seconds, (_, precision) = timed(solve)
                runs.append((seconds, precision))
            except TimeoutError:
                pass
            except FloatingPointError:
                failure = "fails: an iterate is not positive definite"
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
    return min(runs, key=lambda run: run[0], default=failure)


def residual(precision: np.ndarray, s: np.ndarray, alpha: float) -> float:
    gap, spread = np.linalg.inv(precision) - s, np.sqrt(s.diagonal() + alpha)
    excess = np.where(precision != 0, abs(gap - alpha * np.sign(precision)), abs(gap) - alpha)
    return (excess / np.outer(spread, spread)).max()


def most_variable(x: np.ndarray, count: int) -> np.ndarray:
    return np.corrcoef(x[np.argsort(-x.var(axis=1), kind="stable")[:count]])


def agreement(program: str, genes: np.ndarray, cells: np.ndarray) -> None:
    title = "Against R's glasso (thr=1e-7), in entries of the precision matrix"
    table(title, "data", "alpha", "edges", "largest difference", "over sqrt(Θii Θjj)")
    for name, s, alphas in (
        ("Sachs, correlations", np.corrcoef(cells), (0.3, 0.1, 0.01)),
        ("Sachs, covariances", np.cov(cells), (1000, 10)),
        ("nci60, 500 genes", most_variable(genes, 500), (0.5, 0.35)),
        ("nci60, 1,500 genes", most_variable(genes, 1500), (0.7,)),
    ):
        for alpha in alphas:
            ours, theirs = graphical_lasso(s, alpha), in_r(program, "glasso", s, alpha, 1e-7)
            if isinstance(theirs, str):
                row(name, alpha, ours.n_edges, theirs, "")
                continue
            error, spread = abs(ours.precision.toarray() - theirs[1]), theirs[1].diagonal() ** 0.5
            relative = (error / np.outer(spread, spread)).max()
            row(name, alpha, ours.n_edges, f"{error.max():.0e}", f"{relative:.0e}")


def speed(name: str, s: np.ndarray, program: str | None, repeats: int) -> None:
    title = f"{name}, with every solver's default tolerance"
    table(title, "alpha", "solver", "seconds", "relative", "residual")
    graphical_lasso(s, 0.7)  # Compiles the kernels.
    for alpha in (0.7, 0.5, 0.35):
        ours, result = timed(partial(graphical_lasso, s, alpha), repeats)
        runs = {"graphical_lasso": (ours, result.precision.toarray())}
        if program:
            runs["glassoFast"] = in_r(program, "glassoFast", s, alpha, 1e-4, repeats)
        if isinstance(peer := runs.get("glassoFast"), tuple):
            matched = partial(graphical_lasso, s, alpha, rtol=residual(peer[1], s, alpha))
            seconds, result = timed(matched, repeats)
            runs["graphical_lasso, to glassoFast's residual"] = seconds, result.precision.toarray()
        runs["scikit-learn"] = in_scikit_learn(s, alpha, PATIENCE * ours)
        for solver, run in runs.items():
            if isinstance(run, str):
                row(alpha, solver, run, "", "")
            else:
                error = residual(run[1], s, alpha)
                row(alpha, solver, run[0], f"{run[0] / ours:.1f}×", f"{error:.0e}")


def planted(n_variables: int, n_samples: int) -> tuple[np.ndarray, set[tuple[int, int]]]:
    """Shuffled random trees of about 100 variables, with correlations of 0.3 to 0.8 on edges."""
    rng = np.random.default_rng(0)
    x, edges = rng.standard_normal((n_variables, n_samples), np.float32), set()
    tree: list[int] = []
    for child in rng.permutation(n_variables).tolist():
        if rng.random() < 0.01:
            tree = []
        if tree:
            parent = tree[rng.integers(len(tree))]
            weight = rng.uniform(0.3, 0.8) * rng.choice([-1, 1])
            x[child] = weight * x[parent] + (1 - weight**2) ** 0.5 * x[child]
            edges.add((min(parent, child), max(parent, child)))
        tree.append(child)
    return x, edges


def from_store(store: Path, alpha: float) -> tuple[float, float, float, bool, pd.DataFrame]:
    fit = partial(graphical_lasso, data=store, alpha=alpha, correlation=True, memory="1GB")
    with watched() as usage:
        seconds, result = timed(fit)
        edges = result.edges()
    return seconds, usage.driver, result.residual, result.is_approximate, edges


def at_scale(n_variables: int, n_samples: int, alpha: float, *, isolate: bool) -> None:
    x, truth = planted(n_variables, n_samples)
    with tempfile.TemporaryDirectory() as directory:
        store = Path(directory) / "x.zarr"
        xr.DataArray(x, name="x").chunk(dim_0=5000).to_zarr(store, consolidated=False)
        if isolate:  # A fresh process, so that the memory is that of the fit alone.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                outcome = pool.submit(from_store, store, alpha).result()
        else:
            outcome = from_store(store, alpha)
    seconds, megabytes, error, is_approximate, edges = outcome
    real = np.array([pair in truth for pair in zip(edges["source"], edges["target"], strict=True)])
    table(
        f"{n_variables:,} × {n_samples} from Zarr on {CPU_COUNT} threads, alpha={alpha}, "
        f"{len(truth):,} planted edges",
        *("seconds", "peak MB", "exact", "residual", "edges", "planted edges found"),
        "planted among as many strongest",
    )
    shares = (f"{found.sum() / len(truth):.1%}" for found in (real, real[: len(truth)]))
    row(seconds, round(megabytes), not is_approximate, f"{error:.0e}", len(edges), *shares)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, help="a folder with nci60.npz and sachs.csv")
    parser.add_argument("--toy", action="store_true", help="small made-up data and no R")
    parser.add_argument("--rscript", nargs="+", default=[], help="tried before the one on PATH")
    parser.add_argument("--variables", type=int, default=200_000, help="of the Zarr store")
    parser.add_argument("--repeats", type=int, default=3, help="the best time is reported")
    args = parser.parse_args()
    if args.toy:
        speed("60 made-up variables", np.corrcoef(planted(60, 100)[0]), None, 1)
        at_scale(500, 500, 0.3, isolate=False)
        return
    if args.data is None:
        parser.error("give the data folder, or --toy")
    genes = np.load(args.data / "nci60.npz")["X"].astype(float)
    programs = [*args.rscript, "Rscript"]
    if program := find_r("glasso", programs):
        agreement(program, genes, pd.read_csv(args.data / "sachs.csv").to_numpy().T)
    name = "Correlations of nci60's 1,500 most variable genes"
    speed(name, most_variable(genes, 1500), find_r("glassoFast", programs), args.repeats)
    at_scale(args.variables, 500, 0.3, isolate=True)


if __name__ == "__main__":
    main()
