"""The grid that images share, the mask on it, and the labels of its voxels."""

import hashlib
import itertools
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from big_trcm.data.nifti.files import VolumeFile, extra, find_files, open_image, units

# In voxels: far above the rounding of a header, and far below a real shift.
_LARGEST_SHIFT = 0.01


@dataclass(frozen=True, eq=False)
class Grid:
    """What a header says about space. ``qform`` may lead to another space than ``affine``."""

    shape: tuple[int, ...]
    affine: np.ndarray
    qform: np.ndarray
    sform_code: int
    qform_code: int
    space_unit: str
    nifti_version: int

    @classmethod
    def of(cls, image: Any) -> "Grid":
        header = image.header
        qform, qform_code = _qform(header)
        affine = header.get_best_affine() if image.affine is None else image.affine
        if not np.isfinite(affine).all():
            raise ValueError(
                f"The affine of {image.get_filename() or 'the image'} is not finite. "
                "Repair its header."
            )
        return cls(
            (*map(int, image.shape), 1, 1)[:3],
            affine,
            qform if qform_code else affine,
            int(header["sform_code"]),
            qform_code,
            units(header)[0],
            2 if isinstance(header, extra("nibabel").Nifti2Header) else 1,
        )

    @classmethod
    def from_attrs(cls, attrs: Mapping[Any, Any]) -> "Grid":
        return cls(
            tuple(map(int, attrs["grid_shape"])),
            np.reshape(attrs["affine"], (4, 4)),
            np.reshape(attrs["qform"], (4, 4)),
            int(attrs["sform_code"]),
            int(attrs["qform_code"]),
            str(attrs["space_unit"]),
            int(attrs["nifti_version"]),
        )

    def to_attrs(self) -> dict[str, Any]:
        """Flat lists and scalars, which NetCDF can hold as well as Zarr."""
        return {
            "grid_shape": list(self.shape),
            "affine": self.affine.ravel().tolist(),
            "qform": self.qform.ravel().tolist(),
            "sform_code": self.sform_code,
            "qform_code": self.qform_code,
            "space_unit": self.space_unit,
            "nifti_version": self.nifti_version,
        }

    def check_same(self, other: "Grid", name: str, other_name: str) -> None:
        """Refuse a grid whose voxels lie elsewhere."""
        corners = np.array(list(itertools.product(*((0, n) for n in self.shape), [1])))
        shift = np.linalg.norm(corners @ (other.affine - self.affine).T, axis=1).max()
        if other.shape != self.shape:
            difference = f"their shapes are {other.shape} and {self.shape}"
        elif shift > _LARGEST_SHIFT * np.linalg.norm(self.affine[:3, :3], axis=0).min():
            difference = f"their affines place the same voxel up to {shift:.3g} apart"
        else:
            return
        raise ValueError(
            f"{other_name} and {name} are on different grids: {difference}. Resample one to the "
            "other, for instance with nilearn's `resample_to_img`."
        )

    def file_positions(self, voxels: np.ndarray) -> np.ndarray:
        """Where voxels, numbered in C order, lie in a stored volume, which is in Fortran order."""
        return np.ravel_multi_index(np.unravel_index(voxels, self.shape), self.shape, order="F")

    def coordinates(self, voxels: np.ndarray, sources: list[str]) -> dict[str, xr.Variable]:
        """The grid rides on the labels, as xarray and results keep those wherever voxels remain."""
        indices = np.array(np.unravel_index(voxels, self.shape), np.int32)
        places = self.affine[:3, :3] @ indices + self.affine[:3, 3:]
        along = zip("ijkxyz", [*indices, *places], strict=True)
        recorded = {"source_digests": [*map(path_digest, sources)]}
        labels = xr.Variable("voxel", voxels, self.to_attrs() | recorded)
        return {"voxel": labels} | {name: xr.Variable("voxel", values) for name, values in along}


def _qform(header: Any) -> tuple[Any, int]:
    """A quaternion that is no rotation counts as absent, as it does no harm beside an sform."""
    with suppress(ValueError):
        if header["qform_code"] and np.isfinite(qform := header.get_qform()).all():
            return qform, int(header["qform_code"])
    return None, 0


def path_digest(resolved: str) -> str:
    """Recognizes an input without naming it, as stores are shared and paths name subjects."""
    return hashlib.sha256(os.fsencode(resolved)).hexdigest()[:16]


def masked_voxels(mask: Any, grid: Grid, name: str) -> tuple[np.ndarray, list[str]]:
    """The numbers of the voxels in a mask for the image ``name``, and the mask's own files."""
    if mask is None:
        return np.arange(np.prod(grid.shape)), []
    files, title = [], "The mask"
    if isinstance(mask, str | os.PathLike):
        path, *others = find_files(mask)
        if others:
            raise ValueError(f"mask={mask!r} matches {len(others) + 1} files. Name one of them.")
        mask, title = open_image(path), f"The mask {path}"
        values = _only_volume(mask, title)
    else:
        values = np.ma.filled(np.ma.asarray(getattr(mask, "dataobj", mask)), 0)
    if hasattr(mask, "dataobj"):
        grid.check_same(Grid.of(open_image(mask)), name, title)
        files = files_of(mask)
    if (*values.shape, 1, 1)[:3] != grid.shape or values.size != np.prod(grid.shape):
        raise ValueError(
            f"{title} and {name} are on different grids: the mask has shape {values.shape}, but "
            f"one volume of shape {grid.shape} is needed."
        )
    if values.dtype.kind not in "biuf":
        raise TypeError(f"{title} has dtype {values.dtype}, but booleans or numbers are needed.")
    voxels = np.flatnonzero((values != 0) & ~np.isnan(values))
    if not len(voxels):
        raise ValueError(f"{title} is empty: every voxel is zero or NaN. Check its threshold.")
    return voxels, files


def files_of(image: Any) -> list[str]:
    """The one or two files of an image, if it came from any."""
    return [holder.filename for holder in image.file_map.values() if holder.filename]


def _only_volume(image: Any, title: str) -> np.ndarray:
    file = VolumeFile.of(image)
    if file.n_volumes > 1:
        raise ValueError(f"{title} holds {file.n_volumes} volumes, but a single one is needed.")
    (stored,) = file.volumes(range(1))
    return file.scaled(stored).reshape(image.shape, order="F")
