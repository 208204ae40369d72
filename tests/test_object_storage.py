"""Inputs, outputs and scratch on a real S3 server."""

import functools
import subprocess
import sys
import traceback

import fsspec
import numpy as np
import pytest
import zarr

import big_trcm as bt
from big_trcm.storage.output import Output
from tests.checkpoints.jobs import cut_short
from tests.jobs import JOBS, WRITERS, contents, ratings_table, reopened, spread_out, write_matrix
from tests.samples import hide, low_rank

SECRET = "not-for-printing"
X = low_rank(60, 8)
GAPPY, Y, GROUPS = hide(X), X[:, :2].sum(axis=1) + np.sin(np.arange(60)), [0, 1] * 4


@pytest.mark.parametrize("name", JOBS)
def test_a_job_needs_no_disk(name, bucket, cluster, s3_server, tmp_path, monkeypatch):
    """The workers' own credentials are others, so the log shows that the driver's reach them."""
    spread_out(monkeypatch)
    monkeypatch.setitem(fsspec.config.conf, "s3", {"key": "driver", "secret": SECRET})
    job, out = JOBS[name], {"out": f"{bucket}/out.zarr"} if name in WRITERS else {}
    expected = job.numbers(job.run(job.write_input(tmp_path / "in.zarr")))
    result = job.run(job.write_input(f"{bucket}/in.zarr"), scratch=f"{bucket}/scratch", **out)
    np.testing.assert_array_equal(job.numbers(result), expected)
    assert SECRET not in repr(result)
    if out:
        np.testing.assert_array_equal(job.numbers(reopened(name, out["out"])), expected)
    assert {request.access_key for request in s3_server.requests} == {"driver"}
    fs = fsspec.filesystem("s3", use_listings_cache=False)
    assert not any(SECRET.encode() in fs.cat_file(f) for f in fs.find(bucket) if "json" in f)


def _model():
    return bt.fit_trcm(X, rows="identity", columns="l2")


OTHERS = {
    "conditional_mean": (
        GAPPY,
        lambda x, **k: bt.conditional_mean(x, np.eye(60) + 1, np.cov(X.T), **k),
    ),
    "fraa": (GAPPY, lambda x, **k: bt.fraa(x, 3, rtol=0.1, **k).filled),
    "ifraa": (GAPPY, lambda x, **k: bt.ifraa(x, 3, rtol=0.1, **k).filled),
    "decorrelate": (X, lambda x, **k: bt.decorrelate(x, GROUPS, **k)),
    "model.impute": (GAPPY, lambda x, **k: _model().impute(x, **k)),
    "model.sphere": (X, lambda x, **k: _model().sphere(x, **k)),
    "model.sample": (X, lambda _, **k: _model().sample(**k)),
    "cur": (X, lambda x, out, **k: bt.cur(x, 4, 4, **k).reconstruct()),
    "graphical_lasso": (
        X,
        lambda x, out, **k: bt.graphical_lasso(data=x, alpha=0.5, axis=1, **k).precision.data,
    ),
    "fit_array_normal": (
        X,
        lambda x, out, **k: (
            bt.fit_array_normal(x, ["identity", "l2"], **k).covariances[1].to_dense()
        ),
    ),
    "identity_test": (
        X,
        lambda x, out, **k: bt.identity_test(x, "columns", n_simulations=19, **k).p_value,
    ),
    "lars_path": (X, lambda x, out, **k: bt.lars_path(x, Y, max_variables=2, **k).gamma),
    "dglars_path": (
        X,
        lambda x, out, **k: bt.dglars_path(x, Y, family="gaussian", max_variables=2, **k).gamma,
    ),
    "ridge_path": (X, lambda x, out, **k: bt.ridge_path(x, Y, **k).gamma),
}


@pytest.mark.parametrize("name", OTHERS)
def test_the_other_functions_take_urls(name, bucket, monkeypatch):
    values, function = OTHERS[name]
    expected = np.asarray(function(values, out=None))
    monkeypatch.setattr("big_trcm.engine.memory.MemoryPlan.room", lambda *_: 0)
    source = write_matrix(f"{bucket}/in.zarr", values)
    result = function(source, out=f"{bucket}/out.zarr", scratch=f"{bucket}/scratch")
    np.testing.assert_allclose(np.asarray(result), expected, atol=1e-4)


def test_options_reach_the_workers_and_no_repr(bucket, cluster, s3_server):
    options = {"key": "given", "secret": SECRET}
    ratings_table().to_csv(f"{bucket}/ratings.csv", index=False, storage_options=options)
    ratings = bt.read_ratings(f"{bucket}/ratings.csv", store=f"{bucket}/r", storage_options=options)
    assert len(ratings.to_frame()) == len(ratings_table())
    assert {request.access_key for request in s3_server.requests} == {"given"}
    assert SECRET not in repr([ratings, ratings.partitions, ratings.sources])


def test_options_land_in_no_store_checkpoint_or_message(bucket, tmp_path):
    given = {"storage_options": {"key": "given", "secret": SECRET}}
    x = bt.open_array(write_matrix(f"{bucket}/in.zarr", GAPPY), **given)
    fill = functools.partial(bt.fraa, x, rtol=0.1)
    cut_short(fill, 1, rank=3, checkpoint=tmp_path / "job")
    fill(3).save(f"{bucket}/saved.zarr", **given)
    loaded = bt.load(f"{bucket}/saved.zarr", **given)
    loaded.save(tmp_path / "copy.zarr")
    texts = [repr(x), repr(x.encoding), repr(loaded)]
    fsspec.filesystem("s3").rm_file(f"{bucket}/saved.zarr/filled/c/0/0")
    for failing in (
        lambda: fill(2, checkpoint=tmp_path / "job"),
        lambda: loaded.save(f"{bucket}-typo/x", **given),
        lambda: bt.open_array(f"{bucket}/absent", **given),
        lambda: np.asarray(bt.load(f"{bucket}/saved.zarr", **given)),
    ):
        with pytest.raises((OSError, bt.CheckpointMismatchError)) as caught:
            failing()
        texts += traceback.format_exception(caught.value)
    for fs, root in fsspec.url_to_fs(bucket, use_listings_cache=False), fsspec.url_to_fs(tmp_path):
        texts += [fs.cat_file(file).decode("latin-1") for file in fs.find(root)]
    assert SECRET not in "".join(texts)


def test_a_password_in_a_url_stays_out_of_messages():
    with pytest.raises(ValueError, match=r"https://ann:\.\.\.@127.0.0.1/x\?\.\.\.") as refusal:
        bt.impute(GAPPY, out=f"https://ann:{SECRET}@127.0.0.1/x?token={SECRET}")
    assert SECRET not in str(refusal.value)


@pytest.mark.parametrize("keyword", ["out", "scratch", "checkpoint"])
def test_a_missing_bucket_is_refused_and_not_created(keyword, bucket):
    with pytest.raises(FileNotFoundError, match="Cannot write in s3://"):
        bt.impute(GAPPY, **{keyword: f"{bucket}-typo/x"})
    assert not fsspec.filesystem("s3", use_listings_cache=False).exists(f"{bucket}-typo")


@pytest.mark.parametrize("prefix", ["s3a:", "simplecache::s3:"])
def test_an_input_is_known_under_another_name(prefix, bucket):
    source = write_matrix(f"{bucket}/in.zarr", GAPPY)
    with pytest.raises(ValueError, match="overlaps the input"):
        Output(source, overwrite=True, sources=[source.replace("s3:", prefix)])
    with pytest.raises(ValueError, match="overlaps the input"):
        bt.impute(source, out=source.replace("s3:", prefix), overwrite=True)


def ways_to_open(store, name):
    return [
        lambda: store,
        lambda: f"{store}/{name}",
        lambda: zarr.open_group(store, mode="r"),
        lambda: zarr.open_group(store, mode="r")[name],
        lambda: zarr.open_array(f"{store}/{name}", mode="r"),
    ]


@pytest.mark.parametrize("on_s3", [False, True])
def test_a_lost_chunk_is_an_error_however_a_nifti_store_is_opened(on_s3, bucket, tmp_path):
    images = pytest.importorskip("tests.data.nifti.images")
    store = f"{bucket if on_s3 else tmp_path}/study.zarr"
    path = images.save(tmp_path / "bold.nii", images.noise(6))
    stored = bt.read_nifti(path, mask=images.MASK, store=store, scratch=f"{bucket}/scratch")
    np.testing.assert_array_equal(stored, bt.read_nifti(path, mask=images.MASK))
    fsspec.url_to_fs(store)[0].rm_file(f"{store}/signal/c/0/0")
    for way in ways_to_open(store, "signal"):
        with pytest.raises(bt.DamagedStoreError, match="missing"):
            bt.open_array(way()).compute()
    with pytest.raises(bt.DamagedStoreError):
        bt.write_nifti(store, tmp_path / "copy.nii")
    assert not (tmp_path / "copy.nii").exists()


def test_an_unfinished_output_is_refused_however_it_is_opened(bucket, monkeypatch):
    store = f"{bucket}/out.zarr"
    monkeypatch.setattr("big_trcm.storage.output.complete_record", None)
    with pytest.raises(TypeError):
        bt.impute(GAPPY, out=store)
    for way in ways_to_open(store, "data"):
        with pytest.raises(bt.DamagedStoreError, match="unfinished"):
            bt.svd(way(), 2)
    with pytest.raises(bt.DamagedStoreError, match="unfinished"):
        bt.load(store)


def test_scratch_that_is_still_in_use_is_removed_at_exit(bucket, s3_server):
    script = (
        "import numpy, sys; from big_trcm.storage import media, scratch\n"
        "kept = scratch.ScratchDirectory(media.medium_at(sys.argv[1])); kept.put(numpy.ones(3))"
    )
    subprocess.run([sys.executable, "-c", script, bucket], check=True)
    assert any(request.method == "PUT" for request in s3_server.requests)
    assert not contents(bucket)
