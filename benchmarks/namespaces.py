"""Machines of our own on one Linux host: network namespaces, joined in pairs by virtual cables.

No cable leads to the host, whose own network is never changed. Needs root and iproute2.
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


def _ip(*arguments: str) -> str:
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


@dataclass
class Site:
    """Each machine has an address, a home in ``root``, and a link named after each of its peers."""

    root: Path
    cleanup: contextlib.ExitStack
    machines: list[str] = field(default_factory=list)

    def add(self, name: str, *peers: str) -> None:
        space = self._space(name)
        _ip("netns", "add", space)
        self.cleanup.callback(_ip, "netns", "delete", space)  # Its links go with it.
        self.machines.append(name)
        self.home(name).mkdir()
        _ip("-n", space, "link", "set", "lo", "up")
        for peer in peers:
            other_end = "peer", "name", name, "netns", self._space(peer)
            _ip("-n", space, "link", "add", "name", peer, "type", "veth", *other_end)
            for near, far in (name, peer), (peer, name):
                ends = self.address(near), "peer", self.address(far)
                _ip("-n", self._space(near), "address", "add", *ends, "dev", far)
                _ip("-n", self._space(near), "link", "set", "dev", far, "up")

    def address(self, name: str) -> str:
        return f"10.201.1.{self.machines.index(name) + 1}"

    def home(self, name: str) -> Path:
        return self.root / name

    def start(self, name: str, command: list[str], env: dict, **streams) -> subprocess.Popen:
        """Run a command on a machine, in its home and with none of this process's environment."""
        home = str(self.home(name))
        env = env | {"PATH": os.environ["PATH"], "HOME": home, "TMPDIR": home}
        env["PYTHONPATH"] = str(Path(big_trcm.__file__).parents[1])
        command = ["ip", "netns", "exec", self._space(name), *command]
        process = subprocess.Popen(command, env=env, cwd=home, text=True, **streams)
        self.cleanup.callback(process.wait)
        self.cleanup.callback(process.kill)
        return process

    def traffic(self) -> dict[tuple[str, str], int]:
        """The bytes so far, by sender and receiver, headers included."""
        return {
            (name, link["ifname"]): link["stats64"]["tx"]["bytes"]
            for name in self.machines
            for link in json.loads(_ip("-n", self._space(name), "-json", "-statistics", "link"))
            if link["ifname"] in self.machines
        }

    def listeners(self, name: str) -> set[str]:
        """The addresses at which a machine accepts connections."""
        lines = _ip("netns", "exec", self._space(name), "ss", "-Hltn").splitlines()
        return {line.split()[3].rpartition(":")[0] for line in lines}

    def _space(self, name: str) -> str:
        return f"big_trcm-{os.getpid()}-{name}"


@contextlib.contextmanager
def site() -> Iterator[Site]:
    """A place to add machines to. Every process, namespace and link ends with the block."""
    with tempfile.TemporaryDirectory() as root, contextlib.ExitStack() as cleanup:
        yield Site(Path(root), cleanup)
