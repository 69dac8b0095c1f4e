"""Two network namespaces, joined by a veth pair whose rate can be limited.

The namespaces have no names and no other link. They end with the processes that are in them."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

DEVICE = "wire"
ADDRESSES = ("192.0.2.1", "192.0.2.2")
BURST_BYTES = 128 << 10  # what an idle link may send at once: two of the kernel's largest packets


def enter_own_namespace() -> None:
    """Starts this program again in a new network namespace, unless it has done so already."""
    if os.environ.pop("IN_OWN_NAMESPACE", None):
        return
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    if subprocess.run([*unshare, "true"]).returncode:
        sys.exit("Making network namespaces needs root here: sudo make bench-network")
    os.execvpe("unshare", [*unshare, *sys.orig_argv], {**os.environ, "IN_OWN_NAMESPACE": "1"})


@dataclass(frozen=True)
class Link:
    """Host 0 is this process's namespace, and host 1 is that of the process `other_pid`."""

    other_pid: int

    def prefix(self, host: int) -> list[str]:
        """Returns the words that make a command run on a host."""
        return ["nsenter", f"--net=/proc/{self.other_pid}/ns/net"] if host else []

    def run(self, host: int, command: str) -> None:
        subprocess.run([*self.prefix(host), *command.split()], check=True)

    def counters(self) -> tuple[int, int]:
        """Returns the bytes that host 0 has received and sent, with their headers."""
        fields = Path("/proc/net/dev").read_text().split(f"{DEVICE}:")[1].split()
        return int(fields[0]), int(fields[8])

    @contextmanager
    def limited_to(self, bytes_per_second: float) -> Iterator[None]:
        """Limits each direction with a token bucket, whose queue is long enough to drop nothing."""
        bucket = f"tbf rate {8 * bytes_per_second:.0f}bit burst {BURST_BYTES} limit {64 << 20}"
        for host in (0, 1):
            self.run(host, f"tc qdisc add dev {DEVICE} root {bucket}")
        yield
        for host in (0, 1):
            self.run(host, f"tc qdisc delete dev {DEVICE} root")

    def measure_rate(self) -> float:
        """Returns the bytes per second, by the counters, of one TCP stream from host 1."""
        with socket.create_server((ADDRESSES[0], 0)) as server:
            server.settimeout(10)
            send = f"exec cat /dev/zero >/dev/tcp/{ADDRESSES[0]}/{server.getsockname()[1]}"
            command = [*self.prefix(1), "bash", "-c", send]
            with subprocess.Popen(command, stderr=subprocess.DEVNULL), server.accept()[0] as stream:
                buffer, marks = bytearray(1 << 20), []
                for seconds in (0.2, 0.8):  # TCP reaches its speed in the first period
                    end = time.perf_counter() + seconds
                    while time.perf_counter() < end:
                        stream.recv_into(buffer)
                    marks.append((self.counters()[0], time.perf_counter()))
        return (marks[1][0] - marks[0][0]) / (marks[1][1] - marks[0][1])


@contextmanager
def open_link() -> Iterator[Link]:
    """Call enter_own_namespace first."""
    # The second namespace lasts until `cat` reads the end of its input.
    holder = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        assert other.stdout
        other.stdout.readline()
        link = Link(other.pid)
        link.run(0, f"ip link add {DEVICE} type veth peer name {DEVICE} netns {other.pid}")
        for host, address in enumerate(ADDRESSES):
            link.run(host, f"ip address add {address}/24 dev {DEVICE}")
            link.run(host, f"ip link set {DEVICE} up")
            link.run(host, "ip link set lo up")
        yield link
