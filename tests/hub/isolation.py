"""Google's clients may ask a cloud's metadata server even when anonymous, so they run only where none can be reached.

`python -m tests.hub.isolation ARGUMENT...` runs pytest, if its network namespace has loopback alone.
"""

import fcntl
import os
import socket
import struct
import sys

EMULATOR_PORT = 4443  # nothing else is in the namespace
_URL = f"http://127.0.0.1:{EMULATOR_PORT}"
SETTINGS = {
    "STORAGE_EMULATOR_HOST": _URL,
    "FSSPEC_GCS_TOKEN": "anon",
    "GCSFS_NO_TELEMETRY": "1",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    "EPATH_USE_TF": "0",
    "TENSORSTORE_GCS_HTTP_URL": _URL,
    "GOOGLE_AUTH_TOKEN_FOR_TESTING": "dummy",
    "TENSORSTORE_GCS_BACKEND": "gcs",
    "NO_GCE_CHECK": "true",
}
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def require_loopback_alone():
    if (names := [name for _, name in socket.if_nameindex()]) != ["lo"]:
        raise RuntimeError(f"the network namespace has {names}, and not loopback alone")


def require_isolation():
    require_loopback_alone()
    if not SETTINGS.items() <= os.environ.items():
        raise RuntimeError("the clients are not set to the emulator; run tests/hub/test_buckets.py")


if __name__ == "__main__":
    require_loopback_alone()
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    if sys.argv[1:]:
        kept = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        os.execve(sys.executable, [sys.executable, "-m", "pytest", *sys.argv[1:]], kept | SETTINGS)
