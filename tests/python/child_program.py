"""Speaks the protocol of the library's Python child process, in place of the library."""

import json
import socket
import struct
import subprocess
import sys
from pathlib import Path

PROGRAM = Path(__file__).resolve().parents[2] / "src" / "python" / "program"


class ChildError(Exception):
    """The child answered with an 'E' frame."""


class Child:
    """A running job. `file` is opened as descriptor 4, and `prelude` is Python to run first."""

    def __init__(self, job, file="/dev/null", prelude=""):
        self.socket, theirs = socket.socketpair()
        start = f"{prelude}\nimport runpy\nrunpy.run_path({str(PROGRAM)!r}, run_name='__main__')"
        python = [sys.executable, "-B", *(["-c", start] if prelude else [PROGRAM])]
        with theirs:
            self.process = subprocess.Popen(
                ["sh", "-c", 'exec "$@" 4<"$0"', file, *python], stdin=theirs, stdout=theirs
            )
        self.input = self.socket.makefile("rb")
        self.send("J", json.dumps(job).encode())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.input.close()
        self.socket.close()
        self.process.wait(30)

    def send(self, kind, payload=b""):
        self.socket.sendall(struct.pack("<cI", kind.encode(), len(payload)) + payload)

    def receive(self):
        """The next frame's kind and payload. Raises EOFError if the child has ended."""
        header = self.input.read(5)
        if not header:
            raise EOFError
        kind, size = struct.unpack("<cI", header)
        payload = self.input.read(size)
        if kind == b"E":
            raise ChildError(payload.decode())
        return kind.decode(), payload

    def peak_memory(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) << 10
