import pytest
from distributed import Client, LocalCluster


@pytest.fixture(scope="session")
def worker_processes():
    with LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        memory_limit="2GB",
        host="127.0.0.1",
        protocol="tcp://",
        dashboard_address=None,
    ) as local_cluster:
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
