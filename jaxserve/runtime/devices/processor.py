"""What the host's processor can do, and how programs are compiled for it."""

import re
from pathlib import Path

from jaxserve.models.context import ModelContext
from pallas_kernels.cpu import FUSED_SUMS

CPU_INFO = Path("/proc/cpuinfo")


def processor_flags() -> list[str]:
    """Its instruction sets, as Linux names them. None on other systems."""
    found = re.search(r"^(?:flags|Features)\s*:(.*)", CPU_INFO.read_text() if CPU_INFO.exists() else "", re.MULTILINE)
    return found[1].split() if found else []


def compiler_options(model_context: ModelContext, program: str, bucket: int) -> dict[str, str | bool]:
    """Fuse sums in the programs that can have a matmul of one token, or attention. A GPU or a TPU gets no options.

    So does a batch-invariant model, since LLVM may give a fused sum another order in each program.
    """
    fuses = model_context.kernels.on_cpu and not model_context.invariant and (program == "layers" or bucket == 1)
    return dict(FUSED_SUMS) if fuses else {}
