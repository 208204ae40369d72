"""Workers that cannot reach a path, tasks that outlive a job, and what the driver gets to see."""

import contextlib
import shutil
import signal
import socket
import socketserver
import threading
import time

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from distributed import Client

import big_trcm as bt
from big_trcm.data.results import Filled
from big_trcm.engine import reading
from big_trcm.engine.passes import Engine
from big_trcm.storage.scratch import ScratchFile
from tests.jobs import contents, spread_out, write_gappy, write_matrix
from tests.samples import hide, low_rank


@pytest.fixture
def private(tmp_path):
    """A place that only this process sees, like its own disk on a real cluster."""
    return f"memory://{tmp_path.name}/private"


@pytest.fixture
def no_work(monkeypatch):
    monkeypatch.setattr(Engine, "_run", lambda *_: pytest.fail("A pass has started."))


@pytest.mark.parametrize("keyword", ["out", "scratch"])
def test_a_place_that_workers_cannot_write_is_refused(keyword, private, cluster, no_work):
    with pytest.raises(OSError, match=r"workers cannot write in memory://.*tcp://127.*share"):
        bt.impute(hide(low_rank(40, 5)), **{keyword: f"{private}/x"})
    assert not contents(private)


def test_the_default_scratch_is_checked_before_the_data_is_read(private, cluster, no_work):
    x = da.zeros((100_000, 100), chunks=(10_000, 100))
    with dask.config.set(temporary_directory=private), pytest.raises(OSError, match="as scratch="):
        bt.impute(x)


def test_a_result_is_not_saved_where_workers_cannot_see(private, cluster, no_work):
    lazy = Filled(da.ones((4, 3)))
    with pytest.raises(OSError, match="workers cannot see the output"):
        lazy.save(f"{private}/x")


@pytest.mark.parametrize("opener", [str, lambda path: 2 * da.from_zarr(path)])
def test_an_input_that_workers_cannot_see_is_refused(opener, private, cluster, no_work):
    with pytest.raises(OSError, match=r"workers cannot read the input.*private/in.zarr"):
        bt.svd(opener(write_matrix(f"{private}/in.zarr")), 2)


def test_a_store_that_goes_out_of_sight_is_not_read_as_fill_values(tmp_path):
    x = bt.open_array(write_gappy(tmp_path / "in.zarr"))
    shutil.rmtree(tmp_path / "in.zarr")
    with pytest.raises(FileNotFoundError, match="not shared with this process"):
        x.compute()


def _write_slowly(shelf, folder, number):
    (folder / f"started-{number}").touch()
    time.sleep(0.3)
    shelf.put(np.ones(3))
    (folder / f"ended-{number}").touch()


@pytest.mark.parametrize("on_s3", [False, True])
def test_ctrl_c_waits_for_running_tasks_and_leaves_no_scratch(on_s3, scheduler, bucket, tmp_path):
    scratch = bucket if on_s3 else tmp_path / "scratch"

    def count(prefix):
        return len(list(tmp_path.glob(f"{prefix}-*")))

    def interrupt():
        # Python's pool loses sight of a thread that it is just starting, so let it get going.
        while not 0 < count("ended") < count("started"):
            time.sleep(0.01)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def job():
        with Engine(scratch=scratch) as engine:
            shelf = engine.scratch_shelf(0)
            tasks = [(shelf, tmp_path, number) for number in range(200)]
            threading.Thread(target=interrupt, daemon=True).start()
            list(engine.map(_write_slowly, tasks, label="writing", peak_bytes=1))

    with pytest.raises(KeyboardInterrupt):
        job()
    assert 0 < count("started") == count("ended") < 200
    assert not contents(scratch)


@pytest.mark.filterwarnings("ignore::big_trcm.ConvergenceWarning")
def test_the_driver_sees_a_sample_of_bounded_size(cluster, tmp_path, monkeypatch):
    """Counts what the client sends and receives, and what this process reads and writes."""
    counted = []

    def counting(owner, name, size):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a: (counted.append(size(*a)), function(*a))[1])

    counting(ScratchFile, "raw", lambda _, start, stop: stop - start)
    counting(ScratchFile, "write", lambda _, data: data.nbytes)
    counting(reading, "_spans", lambda array, _: array.nbytes)
    n_rows, n_sampled = 4096, 256
    spread_out(monkeypatch, patch_rows=n_sampled)
    monkeypatch.setattr("big_trcm.engine.memory._LARGEST_BLOCK", 2**21)
    options = {"rows": "neighbors", "columns": "diagonal", "overwrite": True, "max_iter": 1}
    options |= {"ridge": 0.1, "penalty": 1.0, "n_neighbors": 4}

    def through_driver(n_columns):
        values = hide(low_rank(n_rows, n_columns), 0.1)
        source = zarr.create_array(tmp_path / str(n_columns), data=values, chunks=(512, n_columns))
        counted.clear()
        with relay(cluster.scheduler.address, counted) as address, Client(address):
            done = bt.impute(source, out=tmp_path / "out.zarr", **options)
        assert done.n_filled == np.isnan(values).sum()
        return sum(counted)

    # What is kept for each row does not grow with the columns, so this leaves only cells.
    rows_worth = (through_driver(220) - through_driver(20)) / (200 * 8)
    assert n_sampled < rows_worth < 4 * n_sampled < n_rows / 3


@contextlib.contextmanager
def relay(address, counted):
    """Forward a port on loopback to the scheduler, noting the bytes that go either way."""
    target = ("127.0.0.1", int(address.rpartition(":")[2]))

    def pump(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(2**20):
                counted.append(len(data))
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    class Forward(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(target) as scheduler:
                threading.Thread(target=pump, args=(self.request, scheduler), daemon=True).start()
                pump(scheduler, self.request)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Forward) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"tcp://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()
