"""How `run --report` learns whether any of its processes had a call. `sitecustomize.py` reads the answer.

It is a socket with one of Linux's abstract names. Unlike a file, it is gone however the command ends.
"""

import socket
import uuid
from contextlib import suppress


def listen() -> str:
    """Opens the socket for the command to inherit, and gives "descriptor:name"."""
    name = f"attention-dispatch-{uuid.uuid4().hex}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as inbox:
        try:
            inbox.bind(f"\0{name}")
        except OSError:  # Not Linux. Reports are still printed, and only their absence goes unexplained.
            return f"-1:{name}"
        inbox.set_inheritable(True)
        return f"{inbox.detach()}:{name}"


def announce(name: str) -> None:
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.setblocking(False)  # A full queue has said it already.
        sender.sendto(b"!", f"\0{name}")
