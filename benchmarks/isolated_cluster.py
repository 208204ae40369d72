"""`impute` on a scheduler and workers that share data only through an S3 server, with the traffic.

Each runs in a network namespace of its own. They see the host's files, for Python's sake, but each
has its own working and temporary directory, which the job must leave untouched. Needs Linux, root
and iproute2, which is why the tests do not run it.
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

import dask.array as da
import fsspec
import numpy as np
import psutil
from distributed import Client
from fields import Field
from harness import row, table
from namespaces import Site, site

import big_trcm as bt

N_COLUMNS = 500
ROUTES = {
    "driver out": [("driver", "scheduler")],
    "driver in": [("scheduler", "driver")],
    "driver with S3": [("driver", "store"), ("store", "driver")],
    "between workers": [("worker", "worker")],
    "workers to S3": [("worker", "store")],
    "workers from S3": [("store", "worker")],
}
PROCESSES = ("driver", "scheduler", "worker")
TERABYTE_ROWS, TERABYTE_WORKERS = 10**12 // (4 * N_COLUMNS), 100


def summary(field: Field, filled: object) -> dict:
    values = np.ascontiguousarray(filled)
    return {"rmse": field.rmse(values), "digest": hashlib.sha256(values).hexdigest()}


class Driver:
    """What runs on the driver's machine, one call for each line of its standard input."""

    def __init__(self, scheduler: str) -> None:
        self.client = Client(scheduler, timeout=120)
        self.ready: set[str] = set()
        self.fs = fsspec.filesystem("s3", use_listings_cache=False)
        self.fs.mkdir("data")
        tempfile.gettempdir()  # The first call tries the directory, with a file.

    def upload(self, n_rows: int) -> None:
        Field(n_rows, N_COLUMNS).write(f"s3://data/{n_rows}.zarr")

    def wait_for(self, n_workers: int) -> None:
        """New workers also load the kernels, which is no part of what grows with the data."""
        self.client.wait_for_workers(n_workers, timeout=120)
        if new := self.client.nthreads().keys() - self.ready:
            toy = Field(200, 10, knots=4).with_gaps()
            self.client.run(bt.impute, toy, rows="neighbors", workers=list(new))
            self.ready |= new

    def impute(self, n_rows: int) -> dict:
        before = self._n_tasks()
        places = {"out": "s3://data/filled.zarr", "scratch": "s3://data/scratch"}
        n_passes = bt.impute(f"s3://data/{n_rows}.zarr", **places).n_passes
        return {"passes": n_passes, "tasks": self._n_tasks() - before}

    def check(self, n_rows: int) -> dict:
        filled = bt.open_array("s3://data/filled.zarr").compute(scheduler="synchronous")
        self.fs.rm("data/filled.zarr", recursive=True)
        if self.fs.find("data/scratch"):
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
    """An S3 server, a scheduler that cannot reach it, a driver, and workers."""

    def __init__(self, machines: Site) -> None:
        self.machines, self.log = machines, machines.root / "log"
        self.processes: dict[str, subprocess.Popen] = {}
        machines.add("store")
        machines.add("scheduler")
        machines.add("driver", "store", "scheduler")
        store = machines.address("store")
        self.address = f"tcp://{machines.address('scheduler')}:8786"
        self.env = {
            "AWS_ENDPOINT_URL": f"http://{store}:9000",
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        # Which kernels BLAS picks decides the last bits, so they are those of this process.
        self.env |= {name: value for name, value in os.environ.items() if "OPENBLAS" in name}
        self.env["OPENBLAS_NUM_THREADS"] = "1"
        self._start("store", ["-m", "moto.server", "--host", store, "--port", "9000"])
        self._dask("scheduler", "scheduler", "--port", "8786")
        while not machines.listeners("store"):
            if self.processes["store"].poll() is not None:
                raise self._failure("store")
            time.sleep(0.2)
        command = [str(Path(__file__).resolve()), "--drive", self.address]
        self._start("driver", command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def grow(self, n_workers: int) -> None:
        names = [f"worker{number}" for number in range(n_workers)]
        for number, name in enumerate(names):
            if name not in self.processes:
                self.machines.add(name, "store", "scheduler", *names[:number])
                size = ("--nthreads", "1", "--memory-limit", "1GB", "--no-nanny")
                self._dask(name, "worker", self.address, *size)
        self.ask("wait_for", n_workers)
        for name in self.machines.machines:
            if others := self.machines.listeners(name) - {self.machines.address(name)}:
                raise RuntimeError(f"The {name} listens on {others}.")

    def ask(self, *call: object) -> object:
        driver = self.processes["driver"]
        print(json.dumps(call), file=driver.stdin, flush=True)
        if not (answer := driver.stdout.readline()):
            raise self._failure("driver")
        return json.loads(answer)

    def meters(self) -> dict[str, float]:
        """So far: the MB on each route, the requests to S3, and the CPU seconds of each role."""
        found = dict.fromkeys([*ROUTES, *PROCESSES, "store"], 0.0)
        for ends, n_bytes in self.machines.traffic().items():
            for route, pairs in ROUTES.items():
                found[route] += n_bytes / 1e6 * (tuple(map(role_of, ends)) in pairs)
        for name, process in self.processes.items():
            found[role_of(name)] += sum(psutil.Process(process.pid).cpu_times()[:2])
        return found | {"S3 requests": self.log.read_text().count(" HTTP/1.1")}

    def disks(self) -> set[tuple[str, int]]:
        """These change when a file comes or goes in the home of the driver or of a worker."""
        names = self.processes.keys() - {"store", "scheduler"}
        return {(name, self.machines.home(name).stat().st_mtime_ns) for name in names}

    def _failure(self, name: str) -> RuntimeError:
        lines = [line for line in self.log.read_text().splitlines() if " HTTP/1.1" not in line]
        return RuntimeError("\n".join([f"The {name} failed:", *lines[-60:]]))

    def _dask(self, name: str, *arguments: str) -> None:
        host = self.machines.address(name)
        listening = ("--host", host, "--no-dashboard", "--dashboard-address", f"{host}:8787")
        self._start(name, ["-m", "dask", *arguments, *listening])

    def _start(self, name: str, arguments: list[str], **streams: int) -> None:
        with self.log.open("a") as log:
            streams = {"stdout": log, "stderr": log} | streams
            command = [sys.executable, *arguments]
            self.processes[name] = self.machines.start(name, command, self.env, **streams)


def role_of(machine: str) -> str:
    return machine.rstrip("0123456789")


def measure(cluster: Cluster, n_rows: int, n_workers: int, expected: dict) -> dict[str, float]:
    cluster.grow(n_workers)
    before, disks = cluster.meters(), cluster.disks()
    used = cluster.ask("impute", n_rows)
    used |= {key: value - before[key] for key, value in cluster.meters().items()}
    if touched := dict(cluster.disks() - disks):
        raise RuntimeError(f"The job used the disk of {', '.join(touched)}.")
    found = cluster.ask("check", n_rows)
    row(
        f"{n_rows:,} ({4 * n_rows * N_COLUMNS / 1e6:.0f} MB)",
        n_workers,
        found["rmse"],
        "yes" if found["digest"] == expected["digest"] else "no",
        used["passes"],
        round(used["tasks"] / used["passes"], 1),
        *(round(used[route], 1) for route in ROUTES),
        used["S3 requests"],
        " / ".join(f"{used[role]:.1f}" for role in PROCESSES),
    )
    if not np.isclose(found["rmse"], expected["rmse"], rtol=1e-3):
        raise RuntimeError(f"On threads the RMSE is {expected['rmse']}.")
    return used


def extrapolate(small: dict[str, float], large: dict[str, float], n_rows: list[int]) -> None:
    """On paper. The low end counts only what the further rows added, and the high end all."""
    table(
        f"In proportion, at {TERABYTE_ROWS:,} rows (1 TB) on {TERABYTE_WORKERS} workers",
        *("what", "for a million rows", "for 1 TB", "for each process"),
    )

    def line(what: str, key: str, unit: str, factor: float) -> None:
        low = max(large[key] - small[key], 0) / (n_rows[-1] - n_rows[0])
        per_row = factor * np.sort([low, large[key] / n_rows[-1]])
        sharing = 1 if key.startswith(("driver", "scheduler")) else TERABYTE_WORKERS
        counts = 10**6, TERABYTE_ROWS, TERABYTE_ROWS / sharing
        row(what, *("{:,.2f} to {:,.2f} {}".format(*per_row * n, unit) for n in counts))

    for route in ROUTES:
        line(route, route, "GB", 1e-3)
    for count in "tasks", "S3 requests":
        line(count, count, "thousand", 1e-3)
    for role in PROCESSES:
        line(f"CPU time, {role}", role, "minutes", 1 / 60)
    x = da.empty((TERABYTE_ROWS, N_COLUMNS), dtype="f4", chunks=(Field.block_rows, N_COLUMNS))
    sizes = {"workers": TERABYTE_WORKERS, "memory": "400MB", "missing": Field.missing}
    planned = bt.plan(bt.impute, x, **sizes).driver_bytes / 1e9
    cells = (f"{size:,.2f} GB" for size in (1e6 * planned / TERABYTE_ROWS, planned, planned))
    row("the driver's memory, as planned", *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = "over 10,000, or the input is one chunk, which the driver reads by itself"
    parser.add_argument("--rows", type=int, nargs="+", default=[30_000, 120_000], help=sizes)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--drive", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.drive:
        drive(args.drive)
        return
    if os.geteuid():
        parser.error("Making namespaces needs root.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that they are torn down

    # This also compiles the kernels, which every machine then finds beside the package.
    fields = {n_rows: Field(n_rows, N_COLUMNS) for n_rows in sorted(args.rows)}
    expected = {n: summary(field, bt.impute(field.with_gaps())) for n, field in fields.items()}
    counts, (first, *larger) = sorted(args.workers), fields
    table(
        f"{N_COLUMNS} columns, 10% missing; workers of one thread and 1 GB; traffic in MB",
        *("rows", "workers", "RMSE", "same bits as on threads", "passes", "tasks a pass"),
        *ROUTES,
        *("S3 requests", "CPU seconds: driver / scheduler / workers"),
    )
    with site() as machines:
        cluster = Cluster(machines)
        for n_rows in fields:
            cluster.ask("upload", n_rows)
        runs = [(first, n) for n in counts] + [(n, counts[-1]) for n in larger]
        used = [measure(cluster, *run, expected[run[0]]) for run in runs]
    if larger:
        extrapolate(used[len(counts) - 1], used[-1], list(fields))


if __name__ == "__main__":
    main()
