import gzip
import sys
import tracemalloc

import nibabel
import numpy as np
import pytest
import xarray as xr
import zarr

from big_trcm import impute, open_array
from big_trcm.data.inputs import as_labelled
from big_trcm.data.matrix import matrix_layout, row_positions
from big_trcm.data.nifti import files, streaming
from big_trcm.data.nifti.reading import read_nifti
from big_trcm.engine.layout import row_blocks
from big_trcm.engine.passes import Engine
from tests.data.nifti.images import AFFINE, GRID, MASK, noise, save


@pytest.fixture
def opened(monkeypatch):
    """For each stream opened to read volumes, its path and the positions that it was sent to."""
    log, open_stream = [], files.open_stream

    def watched(path, mode):
        stream, seeks = open_stream(path, mode), []
        seek = stream.seek
        stream.seek = lambda position: seeks.append(position) or seek(position)
        log.append((path, seeks))
        return stream

    monkeypatch.setattr(files, "open_stream", watched)
    return log


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32", "float32", "float64"])
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("a.nii", nibabel.Nifti1Image),
        ("a.nii.gz", nibabel.Nifti2Image),
        ("a.nii.bz2", nibabel.Nifti1Image),
        ("a.hdr", nibabel.Nifti2Pair),
        ("a.img.gz", nibabel.Nifti1Pair),
    ],
)
def test_every_encoding_reads_as_in_nibabel(tmp_path, name, kind, dtype, order):
    path = save(tmp_path / name, noise(6), kind=kind, dtype=dtype, order=order)
    image, x = nibabel.load(path), read_nifti(path, MASK)
    assert (image.dataobj.slope != 1) == ("int" in dtype)
    assert x.dtype == ("float64" if dtype in ("int32", "float64") else "float32")
    np.testing.assert_array_equal(x, image.get_fdata()[MASK].astype(x.dtype))


def test_voxels_carry_their_indices_and_positions(tmp_path):
    x = read_nifti(save(tmp_path / "a.nii", noise(3)), MASK)
    indices = np.argwhere(MASK)
    np.testing.assert_array_equal(np.column_stack([x.i, x.j, x.k]), indices)
    places = nibabel.affines.apply_affine(AFFINE, indices)
    np.testing.assert_allclose(np.column_stack([x.x, x.y, x.z]), places)
    labelled = as_labelled(x)
    used = row_positions(labelled, matrix_layout(labelled)).coordinates
    np.testing.assert_allclose(used * np.ptp(places, axis=0).max(), places - places.min(0), 1e-6)


def test_patterns_give_natural_order_and_each_volume_its_own_scaling(tmp_path):
    data = noise(12) * np.arange(1, 13)
    for k in range(12):
        save(tmp_path / f"v{k}.img", data[..., k], kind=nibabel.Nifti1Pair, dtype="int16")
    x = read_nifti(tmp_path / "v*")
    np.testing.assert_allclose(x, data.reshape(-1, 12), rtol=1e-4)
    assert set(x.run.values) == {0}
    assert "seconds" not in x.coords


def test_runs_are_labelled_by_file_or_by_volume(tmp_path):
    paths = [save(tmp_path / f"[{n}].nii", noise(n), tr=n) for n in (3, 2)]
    x = read_nifti(paths)
    assert x.run.values.tolist() == [0, 0, 0, 1, 1]
    assert x.volume.values.tolist() == [0, 1, 2, 0, 1]
    assert x.seconds.values.tolist() == [0, 3, 6, 0, 2]
    assert read_nifti(paths, runs=["07", "b"]).run.values.tolist() == ["07"] * 3 + ["b"] * 2
    assert read_nifti(paths, runs=[5, 6, 6, 6, 7]).volume.values.tolist() == [0, 0, 1, 2, 0]


@pytest.mark.parametrize("censor", [[1, 3, 4], np.array([0, 1, 0, 1, 1], bool), [[1], [0, 1]]])
def test_censored_volumes_are_left_out(tmp_path, censor):
    x = read_nifti(save(tmp_path / "a.nii", noise(5)), MASK, runs=[0, 0, 0, 1, 1], censor=censor)
    assert x.time.values.tolist() == [0, 2]
    np.testing.assert_array_equal(x, noise(5)[MASK][:, [0, 2]])


def test_a_mask_is_a_file_an_image_or_an_array_and_nan_is_outside(tmp_path):
    path = save(tmp_path / "a.nii", noise(3))
    values = np.where(MASK, -0.5, np.where(noise(1)[..., 0] > 100, np.nan, 0))
    file = save(tmp_path / "mask.nii.gz", values[..., None])
    in_memory, hidden = nibabel.Nifti1Image(values, AFFINE), np.ma.array(np.ones(GRID), mask=~MASK)
    for mask in (file, nibabel.load(file), in_memory, values, hidden):
        np.testing.assert_array_equal(read_nifti(path, mask), noise(3)[MASK])


def test_store_holds_the_same_array_in_blocks_of_whole_rows(tmp_path, scheduler):
    data = noise(150, grid=(20, 20, 20))
    paths = [save(tmp_path / "a.nii.gz", data[..., :20]), save(tmp_path / "b.nii", data[..., 20:])]
    options = {"runs": ["a", "b"], "drift": 1, "censor": [2, 70]}
    x = read_nifti(paths, store=tmp_path / "x.zarr", **options)
    xr.testing.assert_identical(x, open_array(tmp_path / "x.zarr"))
    lazy = read_nifti(paths, memory="4MB", **options)
    assert lazy.chunks is not None
    xr.testing.assert_allclose(x, lazy, atol=1e-10)
    assert x.voxel.attrs == lazy.voxel.attrs == xr.open_zarr(tmp_path / "x.zarr").voxel.attrs
    assert zarr.open_array(tmp_path / "x.zarr/signal", mode="r").nchunks == 2
    engine, labelled = Engine(), as_labelled(x)
    row_blocks(engine, labelled.values, matrix_layout(labelled), labelled.dtype)
    assert engine.n_passes == 0


def test_many_tiles_are_regrouped_without_changing_the_result(tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "_MOST_TILES", 4)
    monkeypatch.setattr(streaming, "CHUNK_BYTES", 1000)
    path = save(tmp_path / "a.nii.gz", noise(50))
    for store in (None, tmp_path / "x.zarr"):
        x = read_nifti(path, MASK, store, censor=[7])
        np.testing.assert_array_equal(x, np.delete(noise(50)[MASK], 7, axis=1))


def test_the_grid_survives_imputation(tmp_path):
    data = noise(20)
    data[1, 2, 0, 3] = np.nan
    x = read_nifti(save(tmp_path / "a.nii", data), store=tmp_path / "x.zarr")
    filled = impute(x, out=tmp_path / "filled.zarr").filled
    assert filled.notnull().all()
    assert filled.voxel.attrs["affine"] == AFFINE.ravel().tolist()


@pytest.mark.parametrize("n_volumes", [200, 400])
def test_a_gzipped_file_is_decompressed_once(tmp_path, opened, n_volumes):
    path = save(tmp_path / "a.nii.gz", noise(n_volumes, grid=(8, 8, 8)))
    x = read_nifti(path, drift=1, memory="1MB")
    assert np.isfinite(x).all()
    assert opened == [(str(path), [352])]


@pytest.mark.parametrize("as_one_run", [False, True])
def test_memory_is_a_few_volumes_and_the_output(tmp_path, as_one_run):
    mask = np.random.default_rng(0).random((32, 32, 32)) < 0.05
    volume = np.ones((32, 32, 32, 1), "float32")

    def overhead(n):
        path = save(tmp_path / "a.nii.gz", volume.repeat(n, axis=3) if as_one_run else volume)
        tracemalloc.start()
        x = read_nifti(path if as_one_run else [path] * n, mask, memory="8MB")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak - x.nbytes

    # Holding the 180 further images would take 180 times this.
    assert overhead(200) < overhead(20) + 20 * volume.nbytes


def test_a_store_is_replaced_only_on_request_and_never_over_an_input(tmp_path):
    (tmp_path / "in").mkdir()
    path, store = save(tmp_path / "in/a.nii", noise(3)), tmp_path / "x.zarr"
    read_nifti(path, store=store)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        read_nifti(path, store=store)
    assert len(read_nifti(path, MASK, store, overwrite=True)) == MASK.sum()
    with pytest.raises(ValueError, match="overlaps the input"):
        read_nifti(path, store=tmp_path / "in", overwrite=True)


@pytest.mark.parametrize("name", ["z.nii", "z.nii.gz"])
@pytest.mark.parametrize("end", [100, 5000, -3])
def test_a_truncated_file_is_named_early_and_leaves_no_store(
    tmp_path, opened, monkeypatch, name, end
):
    monkeypatch.setattr(streaming, "_TASK_BYTES", 1)
    good, bad = (save(tmp_path / each, noise(30)) for each in ("a.nii.gz", name))
    bad.write_bytes(bad.read_bytes()[:end])
    with pytest.raises(ValueError, match=rf"{name} is .*truncated"):
        read_nifti([good] * 99 + [bad], store=tmp_path / "x.zarr")
    assert len(opened) < 50
    assert set(tmp_path.iterdir()) == {good, bad}


def test_gzip_files_are_checked_and_may_have_several_parts(tmp_path):
    plain, path = save(tmp_path / "a.nii", noise(9)).read_bytes(), tmp_path / "a.nii.gz"
    path.write_bytes(gzip.compress(plain[:2000]) + gzip.compress(plain[2000:]))
    np.testing.assert_array_equal(read_nifti(path, MASK), noise(9)[MASK])
    path.write_bytes(gzip.compress(plain[:3000]))
    with pytest.raises(ValueError, match="5 whole volumes of the 9"):
        read_nifti(path)
    flipped = bytearray(gzip.compress(save(tmp_path / "a.nii", noise(999)).read_bytes(), 0))
    flipped[-20] ^= 1
    path.write_bytes(flipped)
    with pytest.raises(ValueError, match="damaged"):
        read_nifti(path)


@pytest.mark.parametrize(
    ("data", "affine", "message"),
    [
        (noise(2, grid=(5, 4, 3)), AFFINE, r"different grids.*\(5, 4, 3\)"),
        (noise(2), AFFINE + np.eye(4, k=3), "different grids.*affines"),
        (noise(2).astype("complex64"), AFFINE, "complex"),
        (np.zeros(GRID, [(color, "u1") for color in "RGB"]), AFFINE, "RGB"),
        (noise(4).reshape(*GRID, 2, 2), AFFINE, "one series of volumes"),
    ],
)
def test_unsuitable_images_are_refused_from_their_headers(tmp_path, opened, data, affine, message):
    paths = [save(tmp_path / "a.nii", noise(2)), save(tmp_path / "b.nii", data, affine)]
    with pytest.raises((ValueError, TypeError), match=rf"b\.nii.*{message}"):
        read_nifti(paths)
    assert not opened


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": np.full(GRID, np.nan)}, "empty"),
        ({"mask": MASK.T}, "different grids"),
        ({"mask": nibabel.Nifti1Image(np.ones(GRID), np.eye(4))}, "different grids"),
        ({"runs": [0, 1]}, "each of the 6 volumes"),
        ({"runs": [0, 0, 1, 1, 0, 0]}, "returns to the label 0"),
        ({"runs": [0, 0, 0, 1, 1, None]}, "no label at position 5"),
        ({"censor": [1, 1, 0, 1, 1, 1]}, "only 0 and 1"),
        ({"censor": [6]}, "numbered 0 to 5"),
        ({"censor": [True, False]}, "each of the 6 volumes"),
        ({"censor": range(6)}, "every volume"),
        ({"high_pass": 128}, "between 0 and 0.25 Hz"),
        ({"drift": "cosine"}, "degree"),
        ({"drift": 5}, "leave nothing"),
        ({"tr": 0}, "positive"),
        ({"confounds": np.ones((5, 2))}, "5 rows of confounds, but run 0 has 6"),
        ({"confounds": [np.ones(3), np.ones(3)]}, "2 tables"),
        ({"confound_columns": ["csf"]}, "not given"),
    ],
)
def test_bad_options_are_refused_before_reading(tmp_path, opened, options, message):
    with pytest.raises(ValueError, match=message):
        read_nifti(save(tmp_path / "a.nii", noise(6)), **options)
    assert not opened


def test_a_budget_too_small_for_the_store_is_refused_before_reading(tmp_path, opened):
    with pytest.raises(MemoryError, match="Writing the store needs"):
        read_nifti([save(tmp_path / "a.nii", noise(99))] * 9, store=tmp_path / "x", memory="1MB")
    assert not opened


def test_missing_files_and_packages_are_named(tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError, match="No file matches"):
        read_nifti(tmp_path / "*.nii")
    path = save(tmp_path / "a.nii", noise(2))
    monkeypatch.setitem(sys.modules, "nibabel", None)
    with pytest.raises(ImportError, match=r"big_trcm\[nifti\]"):
        read_nifti(path)
