"""Seconds from launch to SERVING, with an empty compile cache and then a full one. Arguments go to `jaxserve serve`.

The weights should be on the disk already.
"""

import sys
import tempfile
import time

from scripts.bench.server import Server


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        for name in "cold", "warm", "warm", "warm":
            began = time.monotonic()
            with Server("--compilation-cache-dir", cache, *sys.argv[1:]):
                print(f"{name}: {time.monotonic() - began:.1f} s", flush=True)


if __name__ == "__main__":
    main()
