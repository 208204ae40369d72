"""What the long jobs survive: dying workers, a killed driver, full disks and damaged stores."""

import itertools
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import dask
import numpy as np
import pytest
import zarr

import big_trcm as bt
from big_trcm.engine import graphs
from big_trcm.storage.scratch import ScratchDirectory
from tests.jobs import JOBS, WRITERS, contents, reopened, spread_out


@pytest.fixture(autouse=True)
def large_data(monkeypatch):
    spread_out(monkeypatch)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A directory in which each job has its input, and its output from an undisturbed run."""
    root = tmp_path_factory.mktemp("finished")
    with pytest.MonkeyPatch.context() as patch:
        spread_out(patch)
        for name, job in JOBS.items():
            source = job.write_input(root / name / "in.zarr")
            if name in WRITERS:
                job.run(source, out=root / name / "out.zarr")
    return root


@dataclass(frozen=True)
class Watched:
    """A kernel that signs with its process id. The first to end with a ``fuse`` kills it."""

    kernel: Any
    signatures: Path
    fuse: Path | None

    def __call__(self, *arguments):
        (self.signatures / str(os.getpid())).touch()
        result = self.kernel(*arguments)
        if self.fuse and not self.fuse.exists():
            try:
                self.fuse.symlink_to(self.signatures / str(os.getpid()))
            except FileExistsError:
                return result
            os.kill(os.getpid(), signal.SIGKILL)
        return result


@pytest.mark.parametrize("name", JOBS)
def test_a_worker_dies_in_a_task_and_another_joins(name, finished, cluster, tmp_path, monkeypatch):
    job, source, fuse = JOBS[name], finished / name / "in.zarr", tmp_path / "fuse"
    (signatures := tmp_path / "signatures").mkdir()
    cluster.wait_for_workers(2)
    with mock.patch.object(graphs, "build", side_effect=graphs.build) as builds:
        expected = job.numbers(job.run(source))
    # The worker dies halfway through the graphs that have several tasks for the cluster.
    n_graphs = sum(1 for call in builds.call_args_list if call.args[3] and call.args[1][1:])
    countdown = itertools.count(-((n_graphs - 1) // 2))
    pids, build = cluster.run(os.getpid), graphs.build
    at_first = set(pids.values())

    def watched(kernel, tasks, combine, slots):
        if slots is None:  # work on a sample, in this process
            return build(kernel, tasks, combine, slots)
        kernel = Watched(kernel, signatures, fuse if tasks[1:] and next(countdown) >= 0 else None)
        if not fuse.exists() or len(list(signatures.iterdir())) > 2:
            return build(kernel, tasks, combine, slots)
        cluster.wait_for_workers(2, timeout=120)  # for the one that the nanny starts
        with dask.annotate(workers=list(cluster.nthreads().keys() - pids.keys())):
            return build(kernel, tasks, combine, slots)

    monkeypatch.setattr(graphs, "build", watched)
    result = job.run(source, scratch=tmp_path / "scratch")
    np.testing.assert_array_equal(job.numbers(result), expected)
    assert int(fuse.readlink().name) in at_first - set(cluster.run(os.getpid).values())
    assert {int(path.name) for path in signatures.iterdir()} - at_first


KILLED_WHILE_WRITING = """
import os, signal, sys
import pytest, zarr
from big_trcm.storage.media import Disk
from tests.jobs import JOBS, WRITERS, spread_out

def die():
    os.kill(os.getpid(), signal.SIGKILL)

async def write_and_die(store, key, value, write=zarr.storage.LocalStore.set):
    await write(store, key, value)
    if "/c/" in key:
        die()

spread_out(pytest.MonkeyPatch())
zarr.storage.LocalStore.set = write_and_die
for name in JOBS:
    if not (child := os.fork()):
        root = f"{sys.argv[1]}/{name}"
        output = {"out": f"{root}/out.zarr", "overwrite": True}
        if name not in WRITERS:  # It writes only scratch.
            output, Disk.write = {}, lambda *given, write=Disk.write: (write(*given), die())
        JOBS[name].run(f"{root}/in.zarr", scratch=sys.argv[2], **output)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL, name
"""


def test_a_driver_killed_while_it_writes_harms_nothing(finished, tmp_path):
    before = contents(finished)
    command = [sys.executable, "-c", KILLED_WHILE_WRITING, finished, tmp_path]
    subprocess.run(command, cwd=Path(__file__).parent.parent, check=True)
    assert before.items() <= contents(finished).items()
    for name in WRITERS:
        (draft,) = (finished / name).glob(".out.zarr.*.partial")
        for opener in bt.load, bt.open_array, bt.read_ratings:
            with pytest.raises(bt.DamagedStoreError, match="unfinished"):
                opener(draft)


def run_with_small_files(job, source, limit, **options):
    """A write past the limit fails in the kernel, as one to a full disk does."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, usual[1]))
    try:
        job.run(source, **options)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


@pytest.mark.parametrize("name", WRITERS)
def test_no_room_for_the_output_harms_nothing(name, finished, monkeypatch):
    monkeypatch.setattr("big_trcm.engine.memory.MemoryPlan.room", lambda *_: 2**30)
    root, before = finished / name, contents(finished / name)
    with pytest.raises(OSError, match="File too large"):
        run_with_small_files(
            JOBS[name], root / "in.zarr", 2000, out=root / "out.zarr", overwrite=True
        )
    assert contents(root) == before


def input_for_scratch(finished, name):
    """Tucker keeps a copy only of data with gaps."""
    return finished / ("impute" if name == "tucker" else name) / "in.zarr"


@pytest.mark.parametrize("name", JOBS)
def test_no_room_in_scratch_harms_nothing(name, finished, tmp_path):
    root, before = finished / name, contents(finished / name)
    source = input_for_scratch(finished, name)
    output = {"out": root / "out.zarr", "overwrite": True} if name in WRITERS else {}
    with pytest.raises(OSError, match="Pass scratch= a larger disk"):
        run_with_small_files(JOBS[name], source, 2000, scratch=tmp_path, **output)
    assert contents(root) == before
    assert not list(tmp_path.iterdir())


@contextmanager
def as_an_ordinary_user():
    """File modes do not bind root. Only the real user changes, for whom rights are looked up."""
    user = os.getuid()
    os.setreuid(user or 65534, -1)
    try:
        yield
    finally:
        os.setreuid(user, -1)


@pytest.mark.parametrize("name", WRITERS)
def test_a_read_only_directory_or_store_is_refused(name, finished):
    with tempfile.TemporaryDirectory() as folder:  # pytest's own are closed to other users
        out = shutil.copytree(finished / name / "out.zarr", Path(folder, "out.zarr").resolve())
        before = contents(folder)
        for locked, unlocked in itertools.permutations([out, out.parent]):
            locked.chmod(0o555)
            unlocked.chmod(0o777)
            refusal = pytest.raises(PermissionError, match=f"because {locked} is not writable")
            with as_an_ordinary_user(), refusal:
                JOBS[name].run(finished / name / "in.zarr", out=out, overwrite=True)
        assert contents(folder) == before


@pytest.mark.parametrize("name", WRITERS)
def test_a_read_only_bucket_is_refused(name, finished, bucket, s3_server):
    out = f"{bucket}/out.zarr"
    zarr.create_array(out, data=np.ones(3))
    before = contents(bucket)
    s3_server.read_only.append(bucket.removeprefix("s3:/"))
    with pytest.raises(PermissionError, match="Cannot write in s3://"):
        JOBS[name].run(finished / name / "in.zarr", out=out, overwrite=True)
    assert contents(bucket) == before


@pytest.mark.parametrize("name", JOBS)
def test_read_only_scratch_is_refused(name, finished, bucket, s3_server):
    s3_server.read_only.append(bucket.removeprefix("s3:/"))
    with pytest.raises(PermissionError, match="Cannot write in s3://"):
        JOBS[name].run(finished / name / "in.zarr", scratch=f"{bucket}/scratch")


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize("on_s3", [False, True])
def test_ctrl_c_leaves_no_scratch(name, on_s3, finished, bucket, tmp_path, monkeypatch):
    scratch, put, count = bucket if on_s3 else tmp_path, ScratchDirectory.put, itertools.count()

    def put_and_interrupt(directory, values):
        kept = put(directory, values)
        if next(count) == 1:
            time.sleep(0.05)  # Python's pool loses sight of a thread that it is just starting.
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return kept

    monkeypatch.setattr(ScratchDirectory, "put", put_and_interrupt)
    # The traceback keeps the job's arrays alive, as it would in a notebook.
    with pytest.raises(KeyboardInterrupt) as _traceback:
        JOBS[name].run(input_for_scratch(finished, name), scratch=scratch)
    assert not contents(scratch)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = [Path.unlink, flip_a_bit, lambda path: os.truncate(path, path.stat().st_size // 2)]


def each_damage(chunk):
    good = chunk.read_bytes()
    for damage in DAMAGE:
        damage(chunk)
        try:
            yield
        finally:
            chunk.write_bytes(good)


def first_chunk(array):
    return min(path for path in array.rglob("*") if path.is_file() and path.name != "zarr.json")


@pytest.mark.parametrize(
    ("name", "array"),
    [("impute", "data"), ("svd", "u"), ("sparse_covariance", "value*"), ("tucker", "core")],
)
def test_a_damaged_output_is_an_error(name, array, finished):
    out = finished / name / "out.zarr"
    for _ in each_damage(first_chunk(next(out.glob(array)))):
        with pytest.raises(bt.DamagedStoreError):
            JOBS[name].numbers(reopened(name, out))


def test_every_array_of_a_model_is_checked(finished):
    out = finished / "ratings/out.zarr"
    for chunks in out.glob("*/c"):
        (chunk := first_chunk(chunks)).rename(aside := finished / "aside")
        with pytest.raises(bt.DamagedStoreError):
            JOBS["ratings"].numbers(bt.load(out))
        aside.rename(chunk)


def test_a_damaged_store_of_ratings_is_an_error(finished):
    store = finished / "ratings/in.zarr"
    uses = [
        JOBS["ratings"].run,
        lambda store: bt.load(store).to_frame(),
        lambda store: bt.read_ratings(store).split(),
        lambda store: bt.open_array(store, "values").compute(),
    ]
    for _ in each_damage(first_chunk(store / "values")):
        for use in uses:
            with pytest.raises(bt.DamagedStoreError):
                use(store)


@pytest.mark.parametrize("name", ["impute", "svd", "sparse_covariance", "tucker", "row_tests"])
def test_a_damaged_output_is_no_input(name, finished):
    out = finished / "impute/out.zarr"
    for _ in each_damage(first_chunk(out / "data")):
        with pytest.raises(bt.DamagedStoreError):
            JOBS[name].run(out)


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", JOBS)
def test_damaged_scratch_is_an_error(name, damage, finished, tmp_path, monkeypatch):
    put, victims = ScratchDirectory.put, []

    def put_and_damage(directory, values):
        kept = put(directory, values)
        if not victims:
            victims.append(damage(Path(kept.path)))
        return kept

    monkeypatch.setattr(ScratchDirectory, "put", put_and_damage)
    with pytest.raises(bt.DamagedStoreError, match="scratch file"):
        JOBS[name].run(input_for_scratch(finished, name), scratch=tmp_path)
    assert not list(tmp_path.iterdir())
