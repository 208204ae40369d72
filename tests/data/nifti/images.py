"""Small images, written by nibabel."""

import nibabel
import numpy as np

AFFINE = np.array([[0, -2.0, 0, 30], [3.0, 0, 0, -12], [0, 0, 2.5, 7], [0, 0, 0, 1]])
GRID = (4, 5, 3)
MASK = np.random.default_rng(0).random(GRID) < 0.6


def noise(n_volumes, seed=0, grid=GRID):
    return np.random.default_rng(seed).normal(100, 5, (*grid, n_volumes))


def save(
    path,
    data,
    affine=AFFINE,
    *,
    kind=nibabel.Nifti1Image,
    dtype=None,
    order="<",
    tr=2.0,
    unit="sec",
):
    image = kind(data, affine, kind.header_class(endianness=order))
    image.set_data_dtype(dtype or data.dtype)
    if tr:
        image.header.set_xyzt_units("mm", unit)
        image.header["pixdim"][4] = tr
    image.to_filename(path)
    return path
