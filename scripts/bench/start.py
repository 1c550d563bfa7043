"""Seconds from launch to SERVING, with an empty compile cache and then a full one. Arguments go to `jaxserve serve`.

The weights should be on the disk already. Exits 1 if a start misses its target, which is set for the default model.
"""

import sys
import tempfile
import time

from scripts.bench.server import Server

TARGET_SECONDS = {"cold": 60, "warm": 15}


def main() -> int:
    missed = False
    with tempfile.TemporaryDirectory() as cache:
        for name in "cold", "warm", "warm", "warm":
            began = time.monotonic()
            with Server("--compilation-cache-dir", cache, *sys.argv[1:]):
                seconds = time.monotonic() - began
            print(f"{name}: {seconds:.1f} s, for a target of {TARGET_SECONDS[name]}", flush=True)
            missed |= seconds > TARGET_SECONDS[name]
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
