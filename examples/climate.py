"""Fill the gaps of a climate field, with error bars, and find the EOFs of its anomalies.

With no path, it uses the tropics of the bundled winds, and puts clouds over them.
"""

import argparse
from pathlib import Path

import numpy as np
import xarray as xr
from scipy.ndimage import gaussian_filter

import big_trcm as bt
import big_trcm.plot  # Without matplotlib, stop now rather than after the work.


def eofs_of(field: xr.DataArray, time: str) -> bt.SVD:
    """Of the departures from the seasonal cycle, with each cell weighted by its area."""
    # Calendars other than the usual one have `dt` too. One year is all seasonal cycle.
    is_dated = hasattr(field[time], "dt") and field[time].dtype.kind != "m"
    if is_dated and np.ptp(field[time].dt.year.values) >= 3:
        by_month = field.groupby(f"{time}.month")
        field = (by_month - by_month.mean()).assign_attrs(field.attrs)
    area = None
    for name, coordinate in field.coords.items():
        if name in ("lat", "latitude") or coordinate.attrs.get("units") == "degrees_north":
            area = np.cos(np.radians(coordinate))
    rank = min(10, field.sizes[time] - 1, field.size // field.sizes[time])
    return bt.svd(field, rank, center="rows", row_weights=area, dim=time)


def time_axis(field: xr.DataArray, name: str | None) -> str:
    dims = list(map(str, field.dims))
    usual = [dim for dim in dims if dim.lower() == "time" or field[dim].dtype.kind == "M"]
    if name in dims or (name is None and len(usual) == 1):
        return name or usual[0]
    raise ValueError(f"Say with --time which of the axes {dims} is time.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", help="a Zarr store or NetCDF file with a time axis")
    parser.add_argument("--variable", help="the variable to use, if there are several")
    parser.add_argument("--time", help="the name of the time axis, if it is unusual")
    parser.add_argument("--output", type=Path, default=Path("climate-output"))
    args = parser.parse_args()

    if args.path:
        try:
            field = bt.open_array(args.path, args.variable)
            time = time_axis(field, args.time)
        except (OSError, ValueError) as error:
            parser.error(str(error).replace("variable=", "--variable "))
    else:
        truth = bt.open_array(Path(__file__).parent / "winds.zarr").sel(lat=slice(-30, 30))
        cover = gaussian_filter(np.random.default_rng(0).normal(size=truth.shape), (0, 1, 1))
        field, time = truth.where(cover < np.quantile(cover, 0.8)), "time"

    args.output.mkdir(parents=True, exist_ok=True)
    done = bt.impute(field, dim=time, std=True, out=args.output / "filled.zarr", overwrite=True)
    print(done)
    eofs = eofs_of(done.filled, time)
    print(eofs)

    if not args.path:
        misses = abs(done.filled - truth).where(field.isnull())
        covered = (misses < 1.645 * done.std).sum() / misses.count()
        print(f"Hidden cells within their 90% intervals: {float(covered):.1%}")
        agreement = xr.corr(eofs.u[..., 0], eofs_of(truth, time).u[..., 0])
        print(f"Correlation of the first EOF with the true one: {abs(float(agreement)):.3f}")

    eofs.save(args.output / "eofs.zarr", overwrite=True)
    done.plot().savefig(args.output / "filled.png")
    eofs.plot().savefig(args.output / "eofs.png")
    print(f"Wrote filled.zarr, eofs.zarr and their pictures in {args.output}")


if __name__ == "__main__":
    main()
