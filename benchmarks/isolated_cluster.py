"""`impute` on a scheduler and workers that share nothing but an S3 server, with the bytes moved.

Each runs in a network namespace of its own, with a private disk. Needs Linux, root and iproute2,
which is why the tests do not run it.
"""

import argparse
import hashlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import fsspec
import numpy as np
import psutil
from distributed import Client
from fields import Field
from harness import row, table
from namespaces import HUB, Site, site

import big_trcm as bt

N_COLUMNS = 500


def summary(field: Field, filled: object) -> dict:
    values = np.ascontiguousarray(filled)
    return {"rmse": field.rmse(values), "digest": hashlib.sha256(values).hexdigest()}


class Driver:
    """What runs on the driver's machine, one call for each line of its standard input."""

    def __init__(self, scheduler: str) -> None:
        self.client = Client(scheduler, timeout=300)
        fsspec.filesystem("s3").mkdir("data")

    def upload(self, n_rows: int) -> None:
        Field(n_rows, N_COLUMNS).write(f"s3://data/{n_rows}.zarr")

    def refusal(self, n_rows: int, n_workers: int) -> str:
        """What comes of asking for scratch on the driver's own disk."""
        self.client.wait_for_workers(n_workers, timeout=300)
        try:
            bt.impute(f"s3://data/{n_rows}.zarr", scratch=Path.home())
        except OSError as error:
            return str(error)
        raise RuntimeError("The workers share a disk with the driver.")

    def impute(self, n_rows: int) -> dict:
        before = self._n_tasks()
        places = {"out": "s3://data/filled.zarr", "scratch": "s3://data/scratch"}
        n_passes = bt.impute(f"s3://data/{n_rows}.zarr", **places).n_passes
        return {"passes": n_passes, "tasks": self._n_tasks() - before}

    def check(self, n_rows: int) -> dict:
        filled = bt.open_array("s3://data/filled.zarr").compute(scheduler="synchronous")
        fs = fsspec.filesystem("s3", use_listings_cache=False)
        fs.rm("data/filled.zarr", recursive=True)
        if fs.find("data/scratch"):
            raise RuntimeError("Scratch was left behind.")
        return summary(Field(n_rows, N_COLUMNS), filled)

    def _n_tasks(self) -> int:
        return self.client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks)


def drive(scheduler: str) -> None:
    driver = Driver(scheduler)
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(driver, method)(*arguments)), flush=True)


class Cluster:
    """The S3 server on the hub, a scheduler that cannot reach it, a driver, and workers."""

    def __init__(self, machines: Site, log: Path) -> None:
        self.machines, self.log, self.workers = machines, log, []
        store = machines.address(HUB, "s3")
        self.env = {
            "AWS_ENDPOINT_URL": f"http://{store}:9000",
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "OPENBLAS_NUM_THREADS": "1",
        }
        self._start(HUB, ["-m", "moto.server", "--host", store, "--port", "9000"])
        machines.add("scheduler", "dask")
        self.scheduler = self._dask("scheduler", "scheduler", "--port", "8786")
        self.address = f"tcp://{machines.address('scheduler', 'dask')}:8786"
        for _ in range(600):
            if machines.listeners(HUB):
                break
            time.sleep(0.2)
        machines.add("driver", "dask", "s3")
        command = [str(Path(__file__).resolve()), "--drive", self.address]
        self.driver = self._start("driver", command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def grow(self, n_workers: int) -> None:
        for number in range(len(self.workers), n_workers):
            self.machines.add(name := f"worker{number}", "dask", "s3")
            size = ("--nthreads", "1", "--memory-limit", "1GB", "--no-nanny")
            self.workers.append(self._dask(name, "worker", self.address, *size))

    def ask(self, *call: object) -> object:
        print(json.dumps(call), file=self.driver.stdin, flush=True)
        if not (answer := self.driver.stdout.readline()):
            raise RuntimeError(f"The driver failed:\n{self.log.read_text()[-4000:]}")
        return json.loads(answer)

    def check_listeners(self) -> None:
        for name in self.machines.machines:
            own = self.machines.address(name, "s3" if name == HUB else "dask")
            if others := self.machines.listeners(name) - {own}:
                raise RuntimeError(f"The {name} listens on {others}.")

    def meters(self) -> dict[str, float]:
        def seconds(*processes: subprocess.Popen) -> float:
            return sum(sum(psutil.Process(each.pid).cpu_times()[:2]) for each in processes)

        return self.machines.traffic() | {
            "requests": self.log.read_text().count(" HTTP/1.1"),
            "driver seconds": seconds(self.driver),
            "scheduler seconds": seconds(self.scheduler),
            "worker seconds": seconds(*self.workers),
        }

    def _dask(self, name: str, *arguments: str) -> subprocess.Popen:
        host = self.machines.address(name, "dask")
        listening = ("--host", host, "--no-dashboard", "--dashboard-address", f"{host}:8787")
        return self._start(name, ["-m", "dask", *arguments, *listening])

    def _start(self, name: str, arguments: list[str], **streams: int) -> subprocess.Popen:
        with self.log.open("a") as log:
            streams = {"stdout": log, "stderr": log} | streams
            return self.machines.start(name, [sys.executable, *arguments], self.env, **streams)


def measure(cluster: Cluster, n_rows: int, n_workers: int, expected: dict) -> None:
    before = cluster.meters()
    counts = cluster.ask("impute", n_rows)
    used = {key: value - before[key] for key, value in cluster.meters().items()}
    found = cluster.ask("check", n_rows)

    def megabytes(machine: str, network: str, *ways: str) -> float:
        ends = tuple(f"-{network} {way}" for way in ways)
        return (
            sum(n for key, n in used.items() if key.startswith(machine) and key.endswith(ends))
            / 1e6
        )

    both = ("sent", "received")
    # The driver talks only to the scheduler, so the rest of what that sends goes to workers.
    to_workers = megabytes("scheduler", "dask", "sent") - megabytes("driver", "dask", "received")
    row(
        f"{n_rows:,} ({4 * n_rows * N_COLUMNS / 1e6:.0f} MB)",
        n_workers,
        found["rmse"],
        "yes" if found["digest"] == expected["digest"] else "no",
        counts["passes"],
        round(counts["tasks"] / counts["passes"], 1),
        *(round(megabytes("driver", "dask", way), 1) for way in both),
        round(megabytes("driver", "s3", *both), 2),
        round(max(megabytes("worker", "dask", "received") - to_workers, 0), 1),
        *(round(megabytes("worker", "s3", way)) for way in both),
        used["requests"],
        " / ".join(f"{used[f'{who} seconds']:.1f}" for who in ("driver", "scheduler", "worker")),
    )
    if not np.isclose(found["rmse"], expected["rmse"], rtol=1e-3):
        raise RuntimeError(f"On threads the RMSE is {expected['rmse']}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[50_000, 150_000])
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--drive", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.drive:
        return drive(args.drive)
    if os.geteuid():
        parser.error("Making namespaces needs root.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that they are torn down

    # This also compiles the kernels, which each machine then gets with its copy of the package.
    fields = {n_rows: Field(n_rows, N_COLUMNS) for n_rows in args.rows}
    expected = {n: summary(field, bt.impute(field.with_gaps())) for n, field in fields.items()}
    counts, (first, *larger) = sorted(args.workers), args.rows
    table(
        f"{N_COLUMNS} columns, 10% missing; workers of one thread and 1 GB; traffic in MB",
        *("rows", "workers", "RMSE", "same bits as on threads", "passes", "tasks a pass"),
        *("driver out", "driver in", "driver with S3", "between workers", "to S3", "from S3"),
        *("S3 requests", "CPU seconds: driver / scheduler / workers"),
    )
    with tempfile.NamedTemporaryFile() as log, site() as machines:
        cluster = Cluster(machines, Path(log.name))
        for n_rows in args.rows:
            cluster.ask("upload", n_rows)
        for n_rows, n_workers in [(first, n) for n in counts] + [(n, counts[-1]) for n in larger]:
            cluster.grow(n_workers)
            refusal = cluster.ask("refusal", n_rows, n_workers)
            cluster.check_listeners()
            measure(cluster, n_rows, n_workers, expected[n_rows])
    return print(f"\nWith scratch on the driver's disk: {refusal}")


if __name__ == "__main__":
    main()
