"""Finds out what the host's processor can do."""

import re
from pathlib import Path

CPU_INFO = Path("/proc/cpuinfo")


def processor_flags() -> list[str]:
    """Returns its instruction sets, as Linux names them. The list is empty on other systems."""
    found = re.search(r"^(?:flags|Features)\s*:(.*)", CPU_INFO.read_text() if CPU_INFO.exists() else "", re.MULTILINE)
    return found[1].split() if found else []
