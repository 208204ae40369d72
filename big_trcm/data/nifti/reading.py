"""Reading NIfTI runs as one (voxel, time) array."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from big_trcm.data.access import checked_output
from big_trcm.data.delivery import deliver
from big_trcm.data.inputs import as_labelled
from big_trcm.data.labelled import Labelled, working_dtype
from big_trcm.data.nifti.cleaning import removed_coordinates, run_basis
from big_trcm.data.nifti.confounds import confounds_by_run
from big_trcm.data.nifti.files import Paths, VolumeFile, find_files, open_image
from big_trcm.data.nifti.grid import Grid, files_of, masked_voxels
from big_trcm.data.nifti.streaming import VoxelSeries, read_series, tile_bytes
from big_trcm.data.nifti.timeline import plan_runs, time_coordinates
from big_trcm.data.writing import write_labelled
from big_trcm.engine.blocks import RowBlocks, split_rows
from big_trcm.engine.generated import generated, placeholder
from big_trcm.engine.handles import Deferred
from big_trcm.engine.layout import Layout
from big_trcm.engine.passes import Engine
from big_trcm.storage.chunks import CHUNK_BYTES
from big_trcm.storage.locations import Location, StorageOptions, resolve
from big_trcm.storage.output import Output


def read_nifti(
    paths: Paths,
    mask: Any = None,
    store: Location | None = None,
    *,
    runs: Any = None,
    drift: int | None = None,
    high_pass: float | None = None,
    tr: float | None = None,
    confounds: Any = None,
    confound_columns: str | Sequence[str] | None = None,
    censor: Any = None,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
    memory: int | str | None = None,
    scratch: Location | None = None,
    progress: bool | None = None,
) -> xr.DataArray:
    """Read NIfTI images as a (voxel, time) array, decompressing each file once.

    With ``drift``, ``high_pass`` or ``confounds``, each run of each voxel is replaced by its
    residuals from one regression on a constant and all of these, over the uncensored volumes.

    Parameters
    ----------
    paths : path, pattern or list of them
        NIfTI-1 or NIfTI-2 files on one grid. A pattern's matches are taken in natural order.
    mask : path, nibabel image or array, optional
        The voxels to keep: those that are neither zero nor NaN. By default all.
    store : path or URL, optional
        The Zarr store to write. Without it a small result is in memory, and a large one is lazy
        over scratch.
    runs : array-like, optional
        A run label for each file or for each volume. By default each 4-D file is a run, and so
        is each sequence of 3-D files; they are numbered from 0.
    drift : int, optional
        The degree of the polynomial to remove. 0 removes only the mean.
    high_pass : float, optional
        Remove cosines up to this frequency in Hz, such as ``1 / 128``.
    tr : float, optional
        The seconds between volumes, in place of what the headers say.
    confounds : array, DataFrame, path, pattern or list of them, optional
        A row for each volume, censored ones included: one table in all, or one for each run.
    confound_columns : str or list of str, optional
        The names of the columns to remove, or patterns such as ``"rot_?"``. By default all.
    censor : array-like, optional
        The volumes to leave out, as booleans (True leaves one out) or numbers from 0: one array
        for all volumes, or a list with one for each run.
    overwrite : bool
        Whether to replace a Zarr store at ``store``.
    storage_options : mapping, optional
        Passed to the fsspec file system of a URL.
    memory, scratch, progress
        Each worker's budget, the directory for intermediate arrays, and whether to show a bar.

    Returns
    -------
    xarray.DataArray
        With the coordinates ``i``, ``j``, ``k``, ``x``, ``y`` and ``z`` along ``voxel``, and
        ``run``, ``volume``, ``seconds`` and any removed regressors along ``time``.

    Examples
    --------
    >>> import nibabel, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     image = nibabel.Nifti1Image(np.arange(8.0).reshape(2, 1, 1, 4), np.eye(4))
    ...     image.to_filename(f"{folder}/bold.nii.gz")
    ...     x = read_nifti(f"{folder}/*.nii.gz", runs=["a", "a", "b", "b"], censor=[0])
    >>> x.to_numpy()
    array([[1., 2., 3.],
           [5., 6., 7.]])
    >>> x.run.to_numpy().tolist(), x.volume.to_numpy().tolist()
    (['a', 'b', 'b'], [1, 0, 1])
    """
    files, grid, image_files = _read_headers(find_files(paths))
    voxels, mask_files = masked_voxels(mask, grid, files[0].path)
    planned = plan_runs(files, runs, censor, tr)
    tables, table_files = confounds_by_run(confounds, confound_columns, planned)
    bases = []
    if drift is not None or high_pass is not None or confounds is not None:
        pairs = zip(planned, tables, strict=True)
        bases = [run_basis(run, drift, high_pass, table) for run, table in pairs if len(run.kept)]
    sources = list(dict.fromkeys(map(resolve, [*image_files, *mask_files, *table_files])))
    output = checked_output(store, overwrite, sources, storage_options)

    along_time = time_coordinates(planned) | removed_coordinates(bases)
    kept = np.isin(np.arange(sum(file.n_volumes for file in files)), along_time["time"])
    template = xr.DataArray(
        placeholder((len(voxels), int(kept.sum()))),
        grid.coordinates(voxels, sources) | along_time,
        ("voxel", "time"),
        name="signal",
    )
    dtype = np.result_type(*{working_dtype(file.dtype) for file in files})
    with Engine(memory, scratch, progress) as engine:
        _check_room(engine, template.size * dtype.itemsize, output)
        positions = grid.file_positions(voxels)
        series = read_series(engine, files, kept, positions, dtype, to_store=output is not None)
        return _deliver(engine, as_labelled(template), replace(series, bases=bases), output)


def _read_headers(paths: list[str]) -> tuple[list[VolumeFile], Grid, list[str]]:
    grid = Grid.of(open_image(paths[0]))
    files, sources = [], []
    for path in paths:
        image = open_image(path)
        grid.check_same(Grid.of(image), paths[0], path)
        files.append(VolumeFile.of(image))
        sources += files_of(image)
    return files, grid, sources


def _check_room(engine: Engine, nbytes: int, output: Output | None) -> None:
    """Refuse now what would otherwise be refused once every file had been read."""
    if output is not None:
        engine.plan.concurrency(3 * min(nbytes, CHUNK_BYTES), "writing the store")
    elif not engine.fits(nbytes):
        engine.check_scratch(2 * nbytes)


def _deliver(
    engine: Engine, labelled: Labelled, series: VoxelSeries, output: Output | None
) -> xr.DataArray:
    shape, dtype = series.shape, series.dtype
    if output is not None:
        return write_labelled(engine, labelled, generated(series, shape, dtype), output)
    groups = split_rows(np.arange(shape[0]), tile_bytes(engine) // (shape[1] * dtype.itemsize))
    handles = [Deferred(series, ((slice(g[0], g[-1] + 1), slice(None)),)) for g in groups]
    blocks = RowBlocks(shape, dtype, groups, handles, (series.shelf,))
    return deliver(engine, labelled, blocks, Layout(shape, (0,), (1,)), None)
