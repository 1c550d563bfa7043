"""Reads what a compiled program will do from its optimized HLO, which is all that can be known without the chip."""

import re
from collections import Counter
from typing import NamedTuple

from jax.stages import Compiled

INSTRUCTION = re.compile(r"^  (?:ROOT )?%?([\w.-]+) = (.*?) ([a-z-]+)\(", re.MULTILINE)
COLLECTIVE = re.compile(r" (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-start)?\(")
# These only name memory, or wait for what another instruction launched.
NO_LAUNCH = re.compile(r"parameter|constant|get-tuple-element|tuple|bitcast|after-all|add-dependency|[a-z-]+-done")
EMPTY_BUFFER = 'custom_call_target="AllocateBuffer"'


class Launch(NamedTuple):
    name: str
    operation: str  # such as fusion, custom-call or copy
    result: str  # its type and shape


def launches(program: Compiled) -> list[Launch]:
    """Returns the kernels and copies that a GPU runs for one call of the program, if it has no loop or condition."""
    text = program.as_text() or ""
    entry = text[text.index("\nENTRY") :].splitlines()
    found = INSTRUCTION.findall("\n".join(line for line in entry if EMPTY_BUFFER not in line))
    return [Launch(name, operation, result) for name, result, operation in found if not NO_LAUNCH.fullmatch(operation)]


def collectives(program: Compiled) -> Counter[str]:
    return Counter(COLLECTIVE.findall(program.as_text() or ""))
