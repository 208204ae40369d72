import dask.array as da
import nibabel
import numpy as np
import pandas as pd
import pytest

from big_trcm import svd
from big_trcm.data.nifti.reading import read_nifti
from big_trcm.data.nifti.writing import write_nifti
from tests.data.nifti.images import AFFINE, GRID, MASK, noise, save


@pytest.fixture
def x(tmp_path):
    mask = save(tmp_path / "mask.nii", MASK.astype("uint8"))
    return read_nifti(save(tmp_path / "bold.nii.gz", noise(6), dtype="int16"), mask)


def written(values, folder, **options):
    return nibabel.load(write_nifti(values, folder / "out.nii.gz", overwrite=True, **options))


def test_tiny_p_values_survive_an_integer_source_and_outside_is_nan(x, tmp_path):
    p = np.resize([1e-8, 1, 4e-6, 1e-300], len(x))
    image = written(p, tmp_path, like=x)
    assert image.shape == GRID
    np.testing.assert_array_equal(image.get_fdata()[MASK], p)
    assert np.isnan(image.get_fdata()[~MASK]).all()
    np.testing.assert_array_equal(image.affine, AFFINE)
    assert (written(p, tmp_path, like=x, outside=1).get_fdata()[~MASK] == 1).all()
    assert written(p < 0.05, tmp_path, like=x).get_data_dtype() == "float32"


def test_labelled_values_are_placed_by_label(x, tmp_path):
    expected = np.full(GRID, np.nan)
    expected[MASK] = x[:, 0].where(np.arange(len(x)) > 0)
    part = x[:0:-1, 0]
    np.testing.assert_array_equal(written(part, tmp_path).get_fdata(), expected)
    np.testing.assert_array_equal(written(part.to_series(), tmp_path, like=x).get_fdata(), expected)


def test_rows_of_values_give_four_dimensions(x, tmp_path):
    for values in (x, x.T, x.to_pandas(), x.to_pandas().T, x.to_numpy(), x.chunk(voxel=7).data):
        np.testing.assert_array_equal(written(values, tmp_path, like=x).get_fdata()[MASK], x)
    assert written(x, tmp_path).header.get_zooms() == (3, 2, 2.5, 2)
    u = svd(x, rank=2).u
    np.testing.assert_array_equal(written(u, tmp_path).get_fdata()[MASK], u)


def test_a_store_goes_back_out_in_blocks(tmp_path, scheduler):
    data, store = noise(60, grid=(8, 8, 8)), tmp_path / "x.zarr"
    read_nifti(save(tmp_path / "a.nii", data), store=store)
    np.testing.assert_array_equal(written(store, tmp_path, memory="1MB").get_fdata(), data)
    np.testing.assert_array_equal(written(np.ones(512), tmp_path, like=store).get_fdata(), 1)


@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
@pytest.mark.parametrize("codes", [(4, 1), (0, 1), (2, 0), (0, 0)])
def test_both_transforms_and_their_codes_are_kept(tmp_path, kind, codes):
    source = kind(noise(2), None)
    source.set_qform(AFFINE, codes[1])
    source.set_sform(AFFINE + 0.1 * np.eye(4, k=1), codes[0])
    source.to_filename(tmp_path / "a.nii")
    source = nibabel.load(tmp_path / "a.nii")
    image = written(read_nifti(tmp_path / "a.nii").mean("time"), tmp_path)
    assert type(image) is kind
    assert (image.header["sform_code"], image.header["qform_code"]) == codes
    np.testing.assert_allclose(image.affine, source.affine, atol=1e-5)
    if codes[1]:
        np.testing.assert_allclose(image.get_qform(), AFFINE, atol=1e-5)


def test_inputs_are_never_replaced_and_other_files_only_on_request(x, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    for name in ("bold.nii.gz", "mask.nii", "link/mask.nii"):
        with pytest.raises(ValueError, match="damage the input"):
            write_nifti(np.ones(len(x)), tmp_path / name, like=x, overwrite=True)
    write_nifti(x, tmp_path / "new/out.nii")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        write_nifti(x, tmp_path / "new/out.nii")


def test_a_failed_write_leaves_the_earlier_file(x, tmp_path):
    def fail(block):
        raise OSError("unreadable")

    path = write_nifti(x, tmp_path / "maps/out.nii")
    before = path.read_bytes()
    with pytest.raises(OSError, match="unreadable"):
        write_nifti(da.ones(len(x)).map_blocks(fail, meta=np.ones(0)), path, like=x, overwrite=True)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == before


def test_values_that_cannot_be_placed_are_refused(x, tmp_path):
    column = x[:, 0].to_series()
    elsewhere = read_nifti(save(tmp_path / "b.nii", noise(2), np.eye(4)))
    for values, like, message in [
        (column, None, "Pass like="),
        (np.ones(3), x, "3 rows, but like= has"),
        (np.ones(GRID), x, "shape"),
        (column.reset_index(drop=True), x, "no voxel of like="),
        (pd.concat([column, column]), x, "repeat the voxel"),
        (x, elsewhere, "different grids"),
    ]:
        with pytest.raises(ValueError, match=message):
            write_nifti(values, tmp_path / "out.nii", like=like)
    with pytest.raises(ValueError, match=r"ends in \.nii"):
        write_nifti(x, tmp_path / "out.img")


@pytest.mark.parametrize(
    "fields",
    [
        {"qform_code": 1, "quatern_b": 0.9, "quatern_c": 0.9},
        {"qform_code": 1, "quatern_b": np.nan},
        {"srow_z": 0},
    ],
)
def test_an_sform_survives_without_a_usable_qform(fields, tmp_path):
    image = nibabel.Nifti1Image(np.ones((2, 2, 1), "f4"), np.diag([2, 3, 4, 1]))
    for name, value in fields.items():
        image.header[name] = value
    nibabel.Nifti1Image(image.dataobj, None, image.header).to_filename(tmp_path / "a.nii")
    written = nibabel.load(write_nifti(read_nifti(tmp_path / "a.nii"), tmp_path / "b.nii"))
    np.testing.assert_array_equal(written.affine, image.header.get_sform())
