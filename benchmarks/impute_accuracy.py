"""The error of the default `impute` on real data, beside peers tuned on the hidden cells."""

import argparse
from pathlib import Path

import imputers
import matrices
import numpy as np
import xarray as xr
from harness import row, table

import big_trcm as bt


def compare(name: str, truth: np.ndarray, pattern: float | str, with_bpca: bool) -> None:
    x = matrices.hide(truth, pattern)
    done = bt.impute(x)
    error = matrices.rmse(done, truth, x)
    # The order of the rows is a clue that the peers don't use, so also take it away.
    order = np.random.default_rng(0).permutation(len(x))
    shuffled = matrices.rmse(bt.impute(x[order]), truth[order], x[order])
    peers = [imputers.knn_settings, imputers.iterative_settings, imputers.soft_impute_settings]
    peers += [imputers.bpca] if with_bpca and x.shape[1] < 50 else []
    errors = [min(matrices.rmse(fill, truth, x) for fill in peer(x)) for peer in peers]
    shown = [*errors, ""][:4]
    ratios = (f"{error / min(errors):.2f}", f"{done.validation_rmse / error:.2f}")
    row(name, pattern, error, shuffled, *shown, *ratios)


def winds_on_their_grid(patterns: list[float | str]) -> None:
    table("Winds as a labelled grid", "hidden", "impute", "validation / true")
    truth = matrices.load("winds", None)
    for pattern in patterns:
        x = matrices.hide(truth, pattern)
        done = bt.impute(xr.DataArray(x.reshape(matrices.WINDS_GRID), dims=("lat", "lon", "time")))
        error = matrices.rmse(done, truth, x)
        row(pattern, error, f"{done.validation_rmse / error:.2f}")


def files_as_they_are(folder: Path) -> None:
    table("Files as they are", "file", "filled", "rows with no data", "model", "validation_rmse")
    for file, variable in [("coads_sst.nc", None), ("bcsd.zarr", "pr"), ("bcsd.zarr", "tas")]:
        done = bt.impute(folder / file, variable=variable)
        model = f"{done.model.rows} × {done.model.columns}"
        row(
            f"{file} {variable or ''}",
            done.n_filled,
            len(done.empty_rows),
            model,
            done.validation_rmse,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="the folder of real data")
    parser.add_argument("--bpca", action="store_true", help="on golub; needs R with pcaMethods")
    parser.add_argument("--toy", action="store_true", help="a corner of the winds, in seconds")
    parser.add_argument("--hidden", nargs="+", default=["0.2", "0.5", "0.8", "clouds"])
    args = parser.parse_args()
    patterns = [0.2] if args.toy else [p if p == "clouds" else float(p) for p in args.hidden]
    names = ["toy"] if args.toy else matrices.NAMES if args.data else ["winds"]

    peers = ("KNNImputer", "IterativeImputer", "soft-impute", "BPCA")
    ours = ("impute", "rows shuffled")
    table("RMSE", "matrix", "hidden", *ours, *peers, "impute / best peer", "validation / true")
    for pattern in patterns:
        for name in names:
            compare(name, matrices.load(name, args.data), pattern, args.bpca)
    winds_on_their_grid(patterns)
    if args.data:
        files_as_they_are(args.data)


if __name__ == "__main__":
    main()
