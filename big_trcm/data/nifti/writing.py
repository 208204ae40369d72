"""Writing values at voxels as a NIfTI image."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
import xarray as xr

from big_trcm.data.inputs import as_labelled
from big_trcm.data.labelled import Labelled
from big_trcm.data.nifti.files import extra, open_stream
from big_trcm.data.nifti.grid import Grid, path_digest
from big_trcm.data.opening import open_array
from big_trcm.engine.layout import Layout, row_blocks
from big_trcm.engine.passes import Engine
from big_trcm.storage.locations import Location, is_url, overlap, resolve

_LONGEST_NIFTI1_AXIS = 2**15 - 1


def write_nifti(
    values: Any,
    path: Location,
    *,
    like: xr.DataArray | Location | None = None,
    outside: float = np.nan,
    overwrite: bool = False,
    memory: int | str | None = None,
    scratch: Location | None = None,
    progress: bool | None = None,
) -> Path:
    """Write one value, or one row of values, for each voxel as a NIfTI image of floats.

    The file appears whole or not at all. float64 values stay float64, so that a tiny p-value
    does not become zero.

    Parameters
    ----------
    values : Series, DataFrame, DataArray, array or path of a store
        Of shape (voxel,) for a 3-D image, or (voxel, k) for a 4-D one. Labelled values are placed
        by their labels, in any order and for any subset. A plain array follows ``like``'s order.
    path : path
        Ends in ``.nii`` or ``.nii.gz``.
    like : DataArray or path of a store, optional
        What `read_nifti` returned, for the grid. A ``DataArray`` derived from that needs none.
    outside : float
        The value of all other voxels. The default is NaN, since 0 is a significant p-value.
    overwrite : bool
        Whether to replace a file at ``path``. A file that the data was read from never is.
    memory, scratch, progress
        Each worker's budget, the directory for intermediate arrays, and whether to show a bar.

    Returns
    -------
    pathlib.Path
        The file written.

    Examples
    --------
    >>> import nibabel, tempfile
    >>> from big_trcm.data.nifti.reading import read_nifti
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     image = nibabel.Nifti1Image(np.ones((3, 1, 1, 5), "int16"), np.eye(4))
    ...     image.to_filename(f"{folder}/bold.nii")
    ...     x = read_nifti(f"{folder}/bold.nii", mask=[True, False, True])
    ...     path = write_nifti([1e-80, 0.5], f"{folder}/p.nii.gz", like=x)
    ...     nibabel.load(path).get_fdata().ravel().tolist()
    [1e-80, nan, 0.5]
    """
    is_single, data = _as_matrix(values)
    template, like_sources = _template(data, like)
    voxels = _voxels(data, template)
    grid = Grid.from_attrs(template.attrs)
    labels = template, data.coords.get("voxel", template)
    digests = np.hstack([each.attrs.get("source_digests", []) for each in labels]).tolist()
    target = _checked_target(path, overwrite, [*data.sources, *like_sources], digests)
    header = _header(grid, data, is_single)
    positions = grid.file_positions(voxels)
    volume = np.full(np.prod(grid.shape), float(outside), data.dtype)
    with Engine(memory, scratch, progress) as engine, _atomic(target, overwrite) as stream:
        header.write_to(stream)
        blocks = row_blocks(engine, data.values, Layout(data.shape, (1,), (0,)), data.dtype)
        cell_bytes = 4 * data.dtype.itemsize
        for _, block in blocks.map(engine, np.asarray, label="writing", cell_bytes=cell_bytes):
            for row in block:
                volume[positions] = row
                stream.write(volume.view(np.uint8).data)
    return target


def _as_matrix(values: Any) -> tuple[bool, Labelled]:
    """Whether the values are a single map, and the values as (voxel, k)."""
    if isinstance(values, str | os.PathLike):
        values = open_array(values)
    shape = np.shape(values)
    if len(shape) not in (1, 2):
        raise ValueError(f"The values have shape {shape}, but (voxel,) or (voxel, k) is needed.")
    matrix: Any = values
    if isinstance(values, xr.DataArray):
        matrix = values.expand_dims("map_", axis=1) if len(shape) == 1 else values
        matrix = matrix.transpose("voxel", ...) if "voxel" in matrix.dims else matrix
    elif isinstance(values, pd.Series):
        matrix = values.to_frame()
    elif isinstance(values, pd.DataFrame):
        matrix = values.T if values.columns.name == "voxel" else values
    elif len(shape) == 1:
        matrix = (values if hasattr(values, "reshape") else np.ma.asarray(values)).reshape(-1, 1)
    return len(shape) == 1, as_labelled(matrix)


def _template(data: Labelled, like: Any) -> tuple[xr.DataArray, list[str]]:
    """The voxel labels that carry the grid, and the store that they are in."""
    own = data.coords.get("voxel")
    own = own if own is not None and "affine" in own.attrs else None
    if like is None and own is not None:
        return own, []
    if isinstance(like, str | os.PathLike) and Path(like).suffix not in (".nii", ".gz"):
        like = open_array(like)
    labels = like.coords.get("voxel") if isinstance(like, xr.DataArray) else None
    if labels is None or "affine" not in labels.attrs:
        raise ValueError(
            "Neither the values nor like= say which grid the voxels are on. Pass like= the array "
            "that read_nifti returned, or the path of its store."
        )
    if own is not None:
        Grid.from_attrs(labels.attrs).check_same(Grid.from_attrs(own.attrs), "like=", "The values")
    return labels, [like.encoding["source"]] if "source" in like.encoding else []


def _voxels(data: Labelled, template: xr.DataArray) -> np.ndarray:
    known = template.to_index()
    if data.dims[0] not in data.coords:
        if data.shape[0] != len(known):
            raise ValueError(
                f"The values have {data.shape[0]} rows, but like= has {len(known)} voxels. Give "
                "one row for each voxel, or label the rows with their voxels."
            )
        labels = known
    else:
        labels = data.indexes[0]
    if labels.has_duplicates:
        repeated = labels[labels.duplicated()].tolist()[0]
        raise ValueError(f"The values repeat the voxel {repeated!r}. Give each voxel once.")
    if len(strangers := labels[known.get_indexer(labels) < 0]):
        raise ValueError(
            f"The values have the label {strangers.tolist()[0]!r}, which is no voxel of like=. "
            "Keep the `voxel` index, or pass a plain array in the order of like=."
        )
    return labels.to_numpy(np.int64)


def _header(grid: Grid, data: Labelled, is_single: bool) -> Any:
    """A fresh header, so that no type, scaling or display range of the source applies."""
    nibabel = extra("nibabel")
    shape = grid.shape if is_single else (*grid.shape, data.shape[1])
    is_wide = grid.nifti_version == 2 or max(shape) > _LONGEST_NIFTI1_AXIS
    header = nibabel.Nifti2Header() if is_wide else nibabel.Nifti1Header()
    header.set_data_shape(shape)
    header.set_data_dtype(data.dtype)
    header["pixdim"][1:4] = np.linalg.norm(grid.affine[:3, :3], axis=0)
    if grid.qform_code:  # Not every affine can be written as one.
        header.set_qform(grid.qform, grid.qform_code)
    header.set_sform(grid.affine, grid.sform_code)
    step = _repetition_time(data)
    header.set_xyzt_units(grid.space_unit, "sec" if step else "unknown")
    header["pixdim"][4] = step or 1
    return header


def _repetition_time(data: Labelled) -> float | None:
    if not {"seconds", "volume"} <= data.coords.keys() or data.dims[1] != "time":
        return None
    seconds, volumes = (data.coords[name].to_numpy() for name in ("seconds", "volume"))
    steps = seconds[volumes > 0] / volumes[volumes > 0]
    return float(steps[0]) if len(steps) and np.allclose(steps, steps[0]) else None


def _checked_target(
    path: Location, overwrite: bool, sources: Iterable[str], digests: list[str]
) -> Path:
    name = os.fspath(path)
    if is_url(name) or not name.lower().endswith((".nii", ".nii.gz")):
        raise ValueError(f"Cannot write {name}. Give a local path that ends in .nii or .nii.gz.")
    resolved = resolve(path)
    for source in [resolved] if path_digest(resolved) in digests else sources:
        if overlap(resolved, source):
            raise ValueError(
                f"The output {resolved} would damage the input {source}. Choose another output."
            )
    target = Path(path).expanduser().absolute()
    _check_free(target, overwrite)
    return target


def _check_free(target: Path, overwrite: bool) -> None:
    if target.is_dir():
        raise IsADirectoryError(f"{target} is a directory. Choose another output.")
    if target.exists() and not overwrite:
        raise FileExistsError(f"{target} is there already. Pass overwrite=True to replace it.")


@contextmanager
def _atomic(target: Path, overwrite: bool) -> Iterator[IO[bytes]]:
    target.parent.mkdir(parents=True, exist_ok=True)
    # The draft has the final name, because gzip records it.
    with tempfile.TemporaryDirectory(".partial", ".", target.parent) as folder:
        draft = Path(folder, target.name)
        with open_stream(str(draft), "wb") as stream:
            yield stream
        _check_free(target, overwrite)  # the job may have taken a while
        draft.replace(target)
