"""Fill the gaps of a Zarr store on a local Dask cluster, and draw the result.

With no path, it hides a fifth of the bundled winds, to compare the fill with the truth.
"""

import argparse
import re
from pathlib import Path

import numpy as np
import xarray as xr
from distributed import Client, LocalCluster
from matplotlib.figure import Figure

import big_trcm as bt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", nargs="?", help="a Zarr store or NetCDF file with gaps")
    parser.add_argument("--variable", help="the variable to fill, if there are several")
    parser.add_argument("--dim", help="the axis that forms the columns, if it is not time")
    parser.add_argument("--output", type=Path, default=Path("quickstart-output"))
    args = parser.parse_args()

    panels = {}
    if args.store:
        try:
            gappy = bt.open_array(args.store, args.variable)
            bt.plan(bt.impute, gappy, dim=args.dim)  # Checks the call before a cluster starts.
        except (OSError, ValueError) as error:
            parser.error(re.sub(r"\b(variable|dim)=", r"--\1=", str(error)))
    else:
        truth = panels["truth"] = bt.open_array(Path(__file__).parent / "winds.zarr")
        hidden = np.random.default_rng(1).random(truth.shape) < 0.2
        gappy = truth.where(~hidden)

    args.output.mkdir(parents=True, exist_ok=True)
    store, picture = args.output / "filled.zarr", args.output / "filled.png"
    loopback = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": None}
    with LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster, Client(cluster):
        done = bt.impute(gappy, dim=args.dim, out=store, overwrite=True)

    print(done)
    print(f"RMSE expected from held-out cells: {done.validation_rmse:.3g}")
    if not args.store:
        misses = (done.filled - truth).values[hidden]
        print(f"RMSE on the hidden cells: {np.sqrt(np.mean(misses**2)):.3g} {truth.units}")
    draw(panels | {"gaps": gappy, "filled": done.filled}, done.model.column_axes[0], picture)
    print(f"Wrote {store} and {picture}")


def draw(panels: dict[str, xr.DataArray], column_axis: int, path: Path) -> None:
    """Show the same slice of each array, thinned to about the size of the picture."""
    example = panels["filled"]
    dims = sorted(example.dims, key=lambda dim: dim != example.dims[column_axis])
    index = {dim: example.sizes[dim] // 2 for dim in dims[:-2]}
    index |= {dim: slice(None, None, max(1, example.sizes[dim] // 500)) for dim in dims[-2:]}
    low, high = np.nanpercentile(example[index], [1, 99])

    figure = Figure(figsize=(4.5 * len(panels), 2.8), layout="constrained")
    axes = figure.subplots(1, len(panels), sharey=True)
    for ax, (title, array) in zip(axes, panels.items(), strict=True):
        image = ax.imshow(array[index], vmin=low, vmax=high, origin="lower", aspect="auto")
        ax.set(title=title, xticks=[], yticks=[])
    figure.colorbar(image, ax=axes, label=f"{example.name} {example.attrs.get('units', '')}")
    figure.savefig(path, dpi=90)


# Workers import this file, so the script must not run on import.
if __name__ == "__main__":
    main()
