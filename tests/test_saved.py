"""Results that earlier releases saved still open, and still work."""

import json
import multiprocessing
import re
import shutil
import tarfile
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import big_trcm as bt
from big_trcm.saved import SAVED_TYPES
from tests.saved.add import FOLDER, VERSION, answers_of
from tests.saved.recipes import RECIPES

SAMPLES = sorted(FOLDER.glob("*/*.tar.xz"))


def name_of(sample):
    return sample.name.removesuffix(".tar.xz")


def files_of(sample):
    with tarfile.open(sample) as archive:
        return {each.name: archive.extractfile(each).read() for each in archive if each.isfile()}


@pytest.fixture(scope="module")
def new_process():
    """One that has fitted and saved nothing."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


def assert_agrees(answer, expected, where):
    if isinstance(expected, dict):
        for key, item in expected.items():
            assert_agrees(answer[key], item, f"{where}: {key}")
    elif np.asarray(expected).dtype.kind == "f":
        floor = 1e-6 * np.abs(np.nan_to_num(expected)).max(initial=0)
        assert_allclose(answer, expected, rtol=1e-5, atol=floor, err_msg=where, strict=True)
    else:
        assert_array_equal(answer, expected, err_msg=where, strict=True)


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: f"{path.parent.name}-{name_of(path)}")
def test_a_sample_gives_the_answers_that_it_gave_before_it_was_saved(sample, new_process, tmp_path):
    for name, content in files_of(sample).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    answers = new_process.submit(answers_of, name_of(sample), tmp_path / "store.zarr").result()
    assert_agrees(answers, json.loads((tmp_path / "answers.json").read_text()), name_of(sample))


def test_this_version_has_a_sample_of_every_recipe_and_saved_type():
    samples = [sample for sample in SAMPLES if sample.parent.name == VERSION]
    assert set(map(name_of, samples)) == set(RECIPES), "Run python -m tests.saved.add"
    records = b"".join(files_of(sample)["store.zarr/_big_trcm/zarr.json"] for sample in samples)
    classes = set(re.findall(r'"class": *"(\w+)"', records.decode()))
    assert classes == {cls.__name__ for cls in (*SAVED_TYPES, bt.Ratings)}, (
        "Add to tests/saved/recipes.py"
    )


def test_no_sample_names_a_place_on_the_machine_that_wrote_it():
    for sample in SAMPLES:
        for name, content in files_of(sample).items():
            if name.endswith(".json"):
                assert not re.search(rb'"(file:|/|[A-Z]:)[/\\\w]', content), f"{sample}: {name}"


def test_an_imputation_from_the_first_release(tmp_path):
    shutil.unpack_archive(FOLDER / "imputation-0.1.0.zip", tmp_path)
    done = bt.load(tmp_path)
    x = np.outer(np.arange(1.0, 7), np.arange(1.0, 5)) + np.sin(np.arange(24.0)).reshape(6, 4)
    x[1, 2] = x[4, 0] = np.nan
    assert list(done.filled.columns) == list("abcd")
    assert (done.std, done.model.rows) == (None, "neighbors")
    assert_allclose(done.model.impute(x).filled, done.filled, rtol=1e-2)
    assert done.model.sample().shape == (6, 4)
    assert np.isfinite(done.model.impute(x[:3]).filled).all()
