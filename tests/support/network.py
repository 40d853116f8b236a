"""Moves this process, and all that it starts, into a network of its own that has only loopback."""

import ctypes
import fcntl
import os
import socket
import struct
import sys
from pathlib import Path

_NEW_NETWORK, _NEW_USER = 0x40000000, 0x10000000
_SET_FLAGS, _UP = 0x8914, 0x1


def isolate():
    """Returns whether that worked. A user without privileges must call it before any thread is started."""
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", HF_HUB_OFFLINE="1", RAY_USAGE_STATS_ENABLED="0")
    os.environ["NO_GCE_CHECK"] = "true"
    if sys.platform != "linux":
        return False
    user, group = os.geteuid(), os.getegid()
    if ctypes.CDLL(None).unshare(_NEW_NETWORK | (_NEW_USER if user else 0)):
        return False
    if user:
        for name, text in {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}.items():
            Path("/proc/self", name).write_text(text)
    with socket.socket() as control:
        fcntl.ioctl(control, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    return True


def attempts_to_leave(counters=None):
    """How often anything in this network has asked for an address beyond loopback, as the kernel counts it.

    `counters` is an open /proc/PID/net/snmp of another network. It can still be read when that process has ended.
    """
    text = counters.read() if counters else Path("/proc/net/snmp").read_text()
    names, values = (line.split() for line in text.splitlines()[:2])
    return int(values[names.index("OutNoRoutes")])


if __name__ == "__main__":
    if not isolate():
        sys.exit("could not make a network namespace")
    os.execvp(sys.argv[1], sys.argv[1:])
