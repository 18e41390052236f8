"""Three hosts on this machine, with a Ray cluster on them and a network that can be slowed and cut. Needs root.

Each has its own network, processes, host name and disk, as Linux namespaces. They meet at a bridge in a fourth
namespace. Nothing has a default route, a name server, or a link to the machine's own network. No namespace has a
name, so all of them end with the process that made them.
"""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

import wiring
from on_cluster import QUIET

NAMES = ("head", "west", "east")
_TOKEN = secrets.token_hex(32)
_BOOT = """
set -e
hostname {name}
ip link set lo up
mount --bind {root}/hosts /etc/hosts
mount --bind {root}/nsswitch.conf /etc/nsswitch.conf
mount -t tmpfs tmpfs /dev/shm
mount --bind {root}/disks/{name} {root}/disks
echo ready
cat
"""


class Host:
    def __init__(self, name, root, running):
        self.name = name
        self.address = f"{wiring.SUBNET}.{NAMES.index(name) + 1}"
        self.disk = root / "disks" / name
        """Its files, as seen from outside."""
        self.home = root / "disks"
        """The same, as it sees them. Other hosts have their own files at this path."""
        (self.disk / "tmp").mkdir(parents=True)
        (self.disk / "ray_bootstrap_config.yaml").write_text("{}")
        self._running = running
        namespaces = ["--net", "--mount", "--uts", "--ipc", "--pid", "--mount-proc", "--fork", "--kill-child"]
        self._power = _ready(
            running, ["unshare", *namespaces, "sh", "-c", _BOOT.format(name=name, root=root)]
        )
        self.pid = Path(f"/proc/{self._power.pid}/task/{self._power.pid}/children").read_text().strip()

    def command(self, *words, folder=""):
        """The command line that runs Python with `words` on this host, in a folder of its disk."""
        variables = {
            **QUIET,
            **{name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ},
            "HOME": self.home,
            "TMPDIR": self.home / "tmp",
            "RAY_TMPDIR": self.home,
            "RAY_ADDRESS": f"{wiring.SUBNET}.1:{wiring.RAY_PORT}",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": _TOKEN,
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            "OMP_WAIT_POLICY": "PASSIVE",
        }
        enter = ["nsenter", "--target", self.pid, "--net", "--mount", "--uts", "--ipc", "--pid"]
        assignments = [f"{name}={value}" for name, value in variables.items()]
        return [*enter, "env", "-i", "-C", str(self.home / folder), *assignments, sys.executable, *words]

    def start_ray(self):
        _ready(self._running, self.command(wiring.__file__, "node", self.address, f"{wiring.SUBNET}.1"))

    def power_off(self):
        self._power.kill()


class Network:
    def __init__(self, root, running):
        names = "".join(f"{wiring.SUBNET}.{number} {name}\n" for number, name in enumerate(NAMES, 1))
        (root / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
        (root / "nsswitch.conf").write_text("passwd: files\nhosts: files\n")
        self.shared = root / "shared"
        """The one folder that all hosts see, as they would a file server that has a network of its own."""
        self.shared.mkdir()
        self.hosts = {name: Host(name, root, running) for name in NAMES}
        self.head = self.hosts["head"]
        pids = [host.pid for host in self.hosts.values()]
        self._switch = _ready(running, ["unshare", "--net", sys.executable, wiring.__file__, "switch", *pids])
        running.callback(lambda: [host.power_off() for host in self.hosts.values()])

    def delay(self, round_trip_s):
        print(round_trip_s, file=self._switch.stdin, flush=True)

    def cut(self, name):
        """Drop the host's frames in silence. Its own link stays up."""
        self._set_port(name, "nomaster")

    def heal(self, name):
        self._set_port(name, "master bridge")

    def reset_connections(self, name):
        """End the head's connections to the host, as a firewall that has forgotten them would."""
        enter = ["nsenter", "--target", self.head.pid, "--net"]
        subprocess.run(
            [*enter, "ss", "--kill", "--tcp", "dst", self.hosts[name].address],
            capture_output=True,
            check=True,
        )

    def part(self, *names, are_parted=True):
        """Drop the frames between these hosts. Each still reaches the others."""
        for name in names:
            self._set_port(name, f"type bridge_slave isolated {'on' if are_parted else 'off'}")

    def kill(self, name):
        """As a loss of power, which closes no connection."""
        self.cut(name)
        self.hosts[name].power_off()

    def _set_port(self, name, words):
        enter = ["nsenter", "--target", str(self._switch.pid), "--net"]
        subprocess.run([*enter, "ip", "link", "set", f"port{NAMES.index(name)}", *words.split()], check=True)


@contextlib.contextmanager
def three_hosts():
    """Yields the `Network`, with Ray running on every host. Each has two CPUs for Ray."""
    with tempfile.TemporaryDirectory() as root, contextlib.ExitStack() as running:
        network = Network(Path(root), running)
        for host in network.hosts.values():
            host.start_ray()
        yield network


def _ready(running, command):
    """Start a program that ends with its input, or with its host, and wait for its first line."""
    process = running.enter_context(
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    )
    running.callback(process.kill)
    assert process.stdout.readline() == "ready\n", command
    return process
