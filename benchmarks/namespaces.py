"""Machines of our own on one Linux host: each has its own network and its own writable disk.

Everything lies within namespaces, so the host's network and mounts are never changed. Needs root
and iproute2.
"""

import contextlib
import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import big_trcm

#: Two networks, so that the bytes to the object store are counted apart from Dask's.
NETWORKS = {"dask": "10.201.1", "s3": "10.201.2"}
HUB = "hub"

# The host's files stay visible for Python's sake, but read-only. `bind` keeps that to this process.
_BOOT = """
set -e
for mounted in $(findmnt --list --noheadings --real --output TARGET); do
    mount -o remount,bind,ro "$mounted"
done
mount -t tmpfs none /dev/shm
mount -t tmpfs none "$HOME"
cp -a "$1" "$HOME"
cd "$HOME"
shift
exec "$@"
"""


def _ip(*arguments: str) -> str:
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


@dataclass
class Site:
    """Machines around a hub, which has a bridge for each network. ``home`` is each one's disk."""

    home: str
    cleanup: contextlib.ExitStack
    machines: list[str] = field(default_factory=list)

    def add(self, name: str, *networks: str) -> None:
        space, hub = self._space(name), self._space(HUB)
        _ip("netns", "add", space)
        self.cleanup.callback(_ip, "netns", "delete", space)
        self.machines.append(name)
        _ip("-n", space, "link", "set", "lo", "up")
        for network in networks:
            if name == HUB:
                _ip("-n", hub, "link", "add", network, "type", "bridge")
            else:
                port, peer = f"{name}-{network}", ("peer", "name", network, "netns", space)
                _ip("-n", hub, "link", "add", port, "type", "veth", *peer)
                _ip("-n", hub, "link", "set", port, "master", network, "up")
            _ip("-n", space, "address", "add", f"{self.address(name, network)}/24", "dev", network)
            _ip("-n", space, "link", "set", network, "up")

    def address(self, name: str, network: str) -> str:
        return f"{NETWORKS[network]}.{self.machines.index(name) + 1}"

    def start(self, name: str, command: list[str], env: dict, **streams) -> subprocess.Popen:
        """Run a command on a machine, with a copy of the package and no other environment."""
        own = {"PATH": os.environ["PATH"]} | dict.fromkeys(
            ["HOME", "TMPDIR", "PYTHONPATH"], self.home
        )
        enter = ["ip", "netns", "exec", self._space(name), "unshare", "--mount"]
        boot = ["sh", "-c", _BOOT, "boot", str(Path(big_trcm.__file__).parent)]
        process = subprocess.Popen([*enter, *boot, *command], env=own | env, text=True, **streams)
        self.cleanup.callback(process.wait)
        self.cleanup.callback(process.kill)
        return process

    def traffic(self) -> dict[str, int]:
        """The bytes so far, under keys such as ``driver-dask sent``, headers included."""
        counts = {}
        for link in json.loads(_ip("-n", self._space(HUB), "-json", "-statistics", "link")):
            counts[f"{link['ifname']} sent"] = link["stats64"]["rx"]["bytes"]
            counts[f"{link['ifname']} received"] = link["stats64"]["tx"]["bytes"]
        return counts

    def listeners(self, name: str) -> set[str]:
        """The addresses at which a machine accepts connections."""
        lines = _ip("netns", "exec", self._space(name), "ss", "-Hltn").splitlines()
        return {line.split()[3].rpartition(":")[0] for line in lines}

    def _space(self, name: str) -> str:
        return f"big_trcm-{os.getpid()}-{name}"


@contextlib.contextmanager
def site() -> Iterator[Site]:
    """A hub to add machines to. Every process and namespace ends with the block."""
    with tempfile.TemporaryDirectory() as home, contextlib.ExitStack() as cleanup:
        made = Site(home, cleanup)
        made.add(HUB, *NETWORKS)
        yield made
