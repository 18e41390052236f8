"""The programs behind `hosts.py`: the switch with its cables, and a host's Ray node.

    python wiring.py switch PID...          in a network namespace of its own; a PID stands for a host
    python wiring.py node ADDRESS HEAD      on a host

A cable is a pair of TAP devices between which the switch copies frames, so a delay needs no netem in the kernel.
"""

import collections
import fcntl
import os
import select
import struct
import subprocess
import sys
import time

SUBNET = "10.77.0"
RAY_PORT = 6379
MTU = 9000

_TUNSETIFF = 0x400454CA
_TAP_WITHOUT_HEADER = 0x1002


def switch(*pids):
    """Join the hosts by a bridge, and carry their frames. Each line of input is a new round trip, in seconds."""
    _ip(f"link add bridge mtu {MTU} up type bridge")
    to_bridge, to_host = {}, {}
    for number, pid in enumerate(pids):
        socket, plug = _tap(f"port{number}"), _tap("eth0")
        _ip(f"link set port{number} mtu {MTU} master bridge up")
        _ip(f"link set eth0 netns {pid}")
        for words in (f"address add {SUBNET}.{number + 1}/24 dev eth0", f"link set eth0 mtu {MTU} up"):
            _ip(words, "nsenter", "--target", pid, "--net")
        to_bridge[plug], to_host[socket] = socket, plug
    print("ready", flush=True)

    under_way, one_way_s = collections.deque(), 0.0
    while True:
        wait_s = max(under_way[0][0] - time.monotonic(), 0) if under_way else None
        for source in select.select([0, *to_bridge, *to_host], [], [], wait_s)[0]:
            if source == 0:
                one_way_s = float(os.read(0, 100) or sys.exit()) / 2
                continue
            try:
                frame = os.read(source, 2 * MTU)
            except OSError:  # Its host is gone.
                del to_bridge[source]
                continue
            if source in to_bridge:
                under_way.append((time.monotonic() + one_way_s, to_bridge[source], frame))
            else:
                _send(to_host[source], frame)
        while under_way and under_way[0][0] <= time.monotonic():
            _send(*under_way.popleft()[1:])


def node(address, head):
    """As `ray start --block`, which refuses to run with the search for an outside address turned off."""
    sys.modules["ray.dashboard.optional_deps"] = None  # As the extra `ray` installs it.
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    is_head = address == head
    parameters = RayParams(
        node_ip_address=address,
        num_cpus=2,
        num_gpus=0,
        object_store_memory=200 << 20,
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
        min_worker_port=10002,
        max_worker_port=19999,
        **({"gcs_server_port": RAY_PORT} if is_head else {"gcs_address": f"{head}:{RAY_PORT}"}),
    )
    started = Node(parameters, head=is_head, shutdown_at_exit=False, spawn_reaper=False)
    print("ready", flush=True)
    while not started.dead_processes():
        time.sleep(1)
    started.kill_all_processes(check_alive=False)


def _tap(name):
    descriptor = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(descriptor, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TAP_WITHOUT_HEADER))
    return descriptor


def _send(descriptor, frame):
    try:  # noqa: SIM105  (`suppress` would slow every frame)
        os.write(descriptor, frame)
    except OSError:  # The device is down, or gone.
        pass


def _ip(words, *prefix):
    subprocess.run([*prefix, "ip", *words.split()], check=True)


if __name__ == "__main__":
    {"switch": switch, "node": node}[sys.argv[1]](*sys.argv[2:])
