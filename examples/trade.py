"""Hoff's analysis of yearly changes in log trade: exporter × importer × commodity × year.

The file holds the array as `X`, and the labels of each axis under its name. Without one, the
example runs on generated data. No nation trades with itself, so those cells are gaps.
"""

import argparse

import numpy as np
import xarray as xr

import big_trcm as bt

AXES = ("exporter", "importer", "commodity", "year")
MODELS = {
    "independent": (),
    "one axis": ("year",),
    "two axes": ("commodity", "year"),
    "three axes": ("exporter", "importer", "commodity"),
    "array normal": AXES,
}


def read(path: str) -> xr.DataArray:
    with np.load(path) as file:
        return xr.DataArray(file["X"], {axis: file[axis] for axis in AXES}, AXES)


def generate() -> xr.DataArray:
    """Neighbors along each axis move together."""
    values = np.random.default_rng(0).normal(size=(8, 8, 4, 10))
    for axis in range(4):
        values = values + 0.5 * np.roll(values, 1, axis)
    values[range(8), range(8)] = np.nan
    nations = list("ABCDEFGH")
    labels = (nations, nations, ["food", "ore", "steel", "tools"], np.arange(1996, 2006))
    return xr.DataArray(values, dict(zip(AXES, labels, strict=True)), AXES)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", help=f"an .npz file with X, {', '.join(AXES)}")
    path = parser.parse_args().path
    try:
        y = read(path) if path else generate()
    except (OSError, KeyError, ValueError) as error:
        parser.error(str(error))

    print(f"{'model':<14}{'log likelihood':>16}{'covariance parameters':>23}{'BIC':>10}")
    for name, correlated in MODELS.items():
        structures = ["full" if axis in correlated else "identity" for axis in AXES]
        model = bt.fit_array_normal(y, structures, replicates="year", mean="cell")
        density = model.log_likelihood(y)
        # Each cell's mean takes one of the years, and the axes share one scale.
        sizes = [y.sizes[axis] - (axis == "year") for axis in correlated]
        count = 1 + sum(size * (size + 1) // 2 - 1 for size in sizes)
        bic = count * np.log(int(y.count())) - 2 * density
        print(f"{name:<14}{density:>16.0f}{count:>23}{bic:>10.0f}")

    for axis in AXES:
        table = model.correlation(axis)
        pairs = (
            table.rename_axis(index=None).where(np.triu(np.ones(table.shape, bool), 1)).unstack()
        )
        print(f"\nStrongest correlations along {axis}")
        for first, second in pairs.abs().nlargest(5).index:
            print(f"{table.loc[first, second]:7.2f}  {second} | {first}")


if __name__ == "__main__":
    main()
