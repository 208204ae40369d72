import signal
import socket
import sys
import tracemalloc
from uuid import uuid4

import dask
import fsspec
import pytest
from distributed import Client, LocalCluster

from big_trcm.engine import passes
from tests import s3


@pytest.fixture(autouse=True)
def every_task_travels(monkeypatch):
    """Test data is small, and the driver would otherwise keep most of its tasks from a cluster."""
    monkeypatch.setattr(passes, "_LARGEST_ON_DRIVER", 0)


@pytest.fixture(autouse=True)
def no_interning_while_tracing(monkeypatch):
    """pathlib interns names. Python now and then rebuilds their table, which takes megabytes."""
    intern = sys.intern
    monkeypatch.setattr(sys, "intern", lambda s: s if tracemalloc.is_tracing() else intern(s))


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_interrupts():
    """A shell starts its background jobs with the signal ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def s3_socket():
    """Takes the S3 server's port before any worker starts, so that all inherit its address."""
    with socket.socket() as listener, pytest.MonkeyPatch.context() as patch:
        listener.bind(("127.0.0.1", 0))
        patch.delenv("AWS_PROFILE", raising=False)
        for name, value in s3.environment(f"http://127.0.0.1:{listener.getsockname()[1]}").items():
            patch.setenv(name, value)
        yield listener


@pytest.fixture(scope="session")
def s3_server(s3_socket):
    pytest.importorskip("moto")
    pytest.importorskip("s3fs")
    with s3.serving(s3_socket) as server:
        yield server


@pytest.fixture
def bucket(s3_server):
    """The URL of an empty S3 bucket, which workers and child processes reach as well."""
    name = f"test-{uuid4().hex[:12]}"
    fsspec.filesystem("s3").mkdir(name)
    s3_server.requests.clear()
    return f"s3://{name}"


@pytest.fixture(scope="session")
def worker_processes():
    # The cluster is mostly idle, and watching itself would take a tenth of a core.
    quiet = {
        "distributed.worker.profile.enabled": False,
        "distributed.admin.tick.interval": "1s",
        "distributed.admin.system-monitor.interval": "5s",
        # This long after a worker's death, the cluster retires it if it happens to be dead again.
        "distributed.deploy.lost-worker-timeout": "1d",
    }
    with (
        dask.config.set(quiet),
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            memory_limit="2GB",
            host="127.0.0.1",
            protocol="tcp://",
            dashboard_address=None,
        ) as local_cluster,
    ):
        yield local_cluster


@pytest.fixture
def cluster(worker_processes):
    """An active client of two worker processes."""
    with Client(worker_processes) as client:
        yield client


@pytest.fixture(params=["threads", "cluster"])
def scheduler(request):
    """Runs a test once on Dask's threads and once on the cluster."""
    if request.param == "cluster":
        request.getfixturevalue("cluster")
    return request.param
