"""What `scripts/tpu-vm` runs. The shell scripts, the unit and `prefetch.py` are for the VM, and the rest for here."""

import sys


def say(text: str) -> None:
    print(f"tpu-vm: {text}", file=sys.stderr, flush=True)
