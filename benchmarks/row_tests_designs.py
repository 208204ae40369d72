"""Seeded studies with known effects, and the peers in R, for the benchmarks of `row_tests`."""

import contextlib
import functools
import subprocess
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import scipy.linalg

SIMULATED = ["independent", "AR rows", "latent", "aligned AR", "batches"]
REAL = ["golub", "nci60"]


@dataclass(frozen=True)
class Case:
    """``share`` of the rows differ between the groups by ``size`` standard deviations."""

    noise: str
    setting: str = "base"
    n_rows: int = 3000
    sizes: tuple[int, int] = (25, 25)
    share: float = 0.1
    size: float = 1.0
    one_sign: bool = False
    heavy: bool = False

    @property
    def name(self) -> str:
        return f"{self.noise}, {self.setting}"


def cases(noise: str) -> list[Case]:
    base = Case(noise, sizes={"golub": (13, 14), "nci60": (32, 32)}.get(noise, (25, 25)))
    unequal = (5, 22) if noise == "golub" else (10, 40)
    changes = {f"{share:.0%} effects": {"share": share} for share in (0, 0.01, 0.2)}
    changes |= {
        f"250 rows, {share:.0%}": {"n_rows": 250, "share": share} for share in (0, 0.01, 0.1, 0.2)
    }
    changes["20% of one sign"] = {"share": 0.2, "one_sign": True}
    changes["5 against 5"] = {"sizes": (5, 5)}
    changes["{} against {}".format(*unequal)] = {"sizes": unequal}
    if noise in SIMULATED:
        changes["heavy tails"] = {"heavy": True}
    if noise in ("independent", "latent"):
        changes["20% of half the size"] = {"share": 0.2, "size": 0.5}
    return [base, *(replace(base, setting=name, **change) for name, change in changes.items())]


def autoregressive(size: int, correlation: float) -> np.ndarray:
    return correlation ** np.abs(np.subtract.outer(np.arange(size), np.arange(size)))


def column_covariance(case: Case) -> np.ndarray:
    """That of the two aligned designs, whose columns lie in five consecutive blocks."""
    width = sum(case.sizes) // 5
    block = autoregressive(width, 0.5) if case.noise == "aligned AR" else np.eye(width) + 0.5
    return scipy.linalg.block_diag(*[block] * 5)


def draw(case: Case, seed: int, data: Path | None = None) -> tuple[np.ndarray, ...]:
    """The matrix, each column's group as 0 or 1, and which rows have an effect."""
    rng = np.random.default_rng([zlib.crc32(case.name.encode()), seed])
    groups = np.repeat([0, 1], case.sizes)
    shape = (case.n_rows, len(groups))
    if case.noise in REAL:
        arrays = _arrays(data, case.noise)
        rows, columns = (rng.permutation(arrays.shape[k])[: shape[k]] for k in (0, 1))
        x = arrays[rows][:, columns]
        units = x.std(axis=1, ddof=1)
    else:
        x, units = _simulated(case, shape, rng), np.ones(case.n_rows)
    changed = rng.permutation(case.n_rows) < round(case.share * case.n_rows)
    signs = 1 if case.one_sign else rng.choice([-1, 1], case.n_rows)
    return x + np.outer(case.size * changed * signs * units, groups), groups, changed


def _simulated(case: Case, shape: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    n_rows, n_columns = shape
    x = rng.standard_t(4, shape) / np.sqrt(2) if case.heavy else rng.standard_normal(shape)
    if case.noise == "independent":
        return x
    if case.noise == "latent":
        return x + rng.standard_normal((n_rows, 2)) @ rng.integers(0, 2, (2, n_columns))
    x = (np.linalg.cholesky(autoregressive(10, 0.9)) @ x.reshape(-1, 10, n_columns)).reshape(shape)
    if case.noise == "aligned AR":
        return x @ np.linalg.cholesky(column_covariance(case)).T
    if case.noise == "batches":
        batches = rng.normal(np.linspace(-0.5, 0.5, 5), np.sqrt(0.5), (n_rows, 5))
        return x + np.repeat(batches, n_columns // 5, axis=1)
    return x


@functools.cache
def _arrays(data: Path, name: str) -> np.ndarray:
    arrays = np.load(data / f"{name}.npz")["X"].astype(float)
    return arrays[:, :27] if name == "golub" else arrays  # The 27 are one kind of leukemia.


# Answers each matrix on its standard input with the seconds taken and the p-values.
_R_PEERS = """
suppressMessages({library(limma); library(sva)})
input <- file("stdin", "rb"); output <- file("/dev/stdout", "wb", raw = TRUE)
sink("/dev/null")
while (length(head <- readBin(input, "double", 3))) {
  group <- readBin(input, "double", head[2])
  x <- matrix(readBin(input, "double", head[1] * head[2]), head[1], byrow = TRUE)
  set.seed(0); start <- Sys.time()
  design <- cbind(1, group)
  if (head[3]) {
    found <- tryCatch(sva(x, design, design[, 1, drop = FALSE]), error = function(e) list(n.sv = 0))
    if (found$n.sv > 0) design <- cbind(design, found$sv)
  }
  p <- eBayes(lmFit(x, design))$p.value[, 2]
  writeBin(c(as.numeric(Sys.time() - start, units = "secs"), unname(p)), output); flush(output)
}
"""


@contextlib.contextmanager
def r_peers() -> Iterator[Callable[..., tuple[float, np.ndarray]]]:
    """A function of ``x, groups, sva`` that gives limma's seconds and p-values."""
    command = ["Rscript", "-e", _R_PEERS]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def limma(x: np.ndarray, groups: np.ndarray, sva: bool) -> tuple[float, np.ndarray]:
            process.stdin.write(np.r_[x.shape, sva, groups, x.ravel()].astype(float).tobytes())
            process.stdin.flush()
            answer = np.frombuffer(process.stdout.read(8 * (len(x) + 1)))
            return answer[0], answer[1:]

        yield limma
