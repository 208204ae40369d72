"""The real matrices that the imputation benchmarks use, and ways to hide their cells."""

from pathlib import Path

import numpy as np
from scipy.ndimage import gaussian_filter

import big_trcm as bt

NAMES = ["winds", "haxby", "nci60", "golub", "spellman800"]
WINDS = Path(__file__).parent.parent / "examples" / "winds.zarr"
WINDS_GRID = (37, 72, 132)


def load(name: str, folder: Path | None) -> np.ndarray:
    """Rows are grid points, voxels or genes; columns are times or samples."""
    if name == "winds":
        return bt.open_array(WINDS).values.reshape(132, -1).T.astype(float)
    if name == "toy":
        return load("winds", folder)[600:900, :20]
    if name == "haxby":
        import nibabel

        bold, mask = (
            nibabel.load(folder / f"haxby/{f}.nii.gz").get_fdata() for f in ("bold", "mask")
        )
        return bold[mask > 0][:, :484]
    return np.load(folder / f"{name}.npz")["X"]


def hide(truth: np.ndarray, pattern: float | str) -> np.ndarray:
    """Hide a share of the cells at random, or 30% of them under "clouds"."""
    rng = np.random.default_rng(1)
    if pattern != "clouds":
        return np.where(rng.random(truth.shape) < pattern, np.nan, truth)
    on_grid = truth.size == np.prod(WINDS_GRID)
    shape, widths = (WINDS_GRID, (3, 3, 0)) if on_grid else (truth.shape, (10, 2))
    cover = gaussian_filter(rng.normal(size=shape), widths).reshape(truth.shape)
    return np.where(cover > np.quantile(cover, 0.7), np.nan, truth)


def rmse(filled: object, truth: np.ndarray, gappy: np.ndarray) -> float:
    """On the hidden cells of rows that keep some data."""
    hidden = np.isnan(gappy) & ~np.isnan(truth) & ~np.isnan(gappy).all(axis=1, keepdims=True)
    return float(
        np.sqrt(np.mean((np.reshape(np.asarray(filled), truth.shape) - truth)[hidden] ** 2))
    )
