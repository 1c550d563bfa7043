"""Every program of a step but its layers, through the real GPU compiler at Llama-3.1-8B's shape. Nothing runs."""

import re
from dataclasses import replace

import pytest

from jaxserve.runtime.compile.programs import Programs
from jaxserve.runtime.startup.sizing import bytes_per_device
from jaxserve.runtime.step.samplers import SAMPLERS
from jaxserve.tools.plan import hlo
from tests.gpu import compile_without_spills, count_loops, gpu_devices
from tests.marks import in_ci
from tests.runtime.compile.test_compiles import programs_for

pytestmark = pytest.mark.slow

SET_UPS = {
    "plain": {},
    "n-gram drafts and swaps": {"speculative": "ngram", "preemption": "swap", "swap_space": 1},
    "draft model": {"speculative": "ngram"},
    "invariant, with processed logprobs": {},
    "four GPUs": {},
}


def set_up(name):
    programs, _ = programs_for(gpu_devices(4 if name == "four GPUs" else 1), "gpu", "h100", **SET_UPS[name])
    invariant = name.startswith("invariant")
    model_context = replace(
        programs.model_context, invariant=invariant, borrowed_table=0 if name == "draft model" else None
    )
    return Programs(model_context, programs.shapes, programs.vocab_size, processed_logprobs=invariant)


def largest_of_each(programs):
    return [(one, max(one.buckets)) for one in programs.all if one.buckets and one not in programs.layers]


def passes(program, rows, vocab_size):
    """How often the program reads or writes a whole array of logits or the like. Gathers and scatters touch little."""
    text = program.as_text()
    whole = re.compile(rf"[fu]32\[(?:{rows},{vocab_size}|{vocab_size},{rows})\]")
    results = {name: result for name, result, _ in hlo.INSTRUCTION.findall(text)}
    count = 0
    for launch in hlo.launches(program):
        writes = 0 if "scatter" in launch.name else len(whole.findall(launch.result))
        if writes or "reduce" in launch.name:
            operands = re.search(rf"%{re.escape(launch.name)} = .*? {launch.operation}\((.*?)\)", text)[1]
            count += writes + sum(bool(whole.match(results[name])) for name in re.findall(r"%([\w.-]+)", operands))
    return count


@pytest.mark.parametrize("name", in_ci(SET_UPS, 1, 2))
def test_no_program_is_lowered_with_a_loop_or_condition(name):
    programs = set_up(name)
    for program, bucket in largest_of_each(programs):
        assert not re.search("stablehlo.(case|if|while)", programs.lower(program, bucket).as_text()), program.name


@pytest.mark.thorough
@pytest.mark.parametrize("name", SET_UPS)
def test_the_compiler_adds_no_loop_or_condition_and_copies_no_slots(name):
    programs = set_up(name)
    for program, bucket in largest_of_each(programs):
        compiled = compile_without_spills(programs.lower(program, bucket))
        assert count_loops(compiled) == 0, program.name
        if program not in (programs.score, programs.pool, *programs.imports, *programs.exports):
            assert compiled.memory_analysis().alias_size_in_bytes >= bytes_per_device(programs.slots), program.name


BUDGETS = [
    ("plain", "argmax", 15, 3),
    ("plain", "draw", 38, 7),
    ("plain", "adjust", 52, 12),
    ("plain", "sample", 88, 42),
    ("four GPUs", "draw", 40, 9),
]


@pytest.mark.parametrize(("where", "name", "most_launches", "most_passes"), in_ci(BUDGETS, 1))
def test_256_rows_are_sampled_in_few_launches_and_passes(where, name, most_launches, most_passes):
    """The passes include the one that writes the logits."""
    programs = set_up(where)
    compiled = compile_without_spills(programs.lower(programs.samplers[SAMPLERS[name]], 256))
    assert count_loops(compiled) == 0
    assert len(hlo.launches(compiled)) <= most_launches
    assert 2 <= passes(compiled, 256, programs.vocab_size) <= most_passes
    sorted_lengths = re.findall(r"= \(?\w+\[256,(\d+)\].* sort\(", compiled.as_text())
    assert bool(sorted_lengths) == (name != "argmax") and all(int(length) <= 1024 for length in sorted_lengths)


def test_binding_writes_the_slots_in_place():
    programs = set_up("plain")
    compiled = compile_without_spills(programs.lower(programs.bind, programs.bind.buckets[-1]))
    memory = compiled.memory_analysis()
    assert count_loops(compiled) == 0 and len(hlo.launches(compiled)) <= 16
    assert memory.alias_size_in_bytes >= bytes_per_device(programs.slots) and memory.temp_size_in_bytes < 2**20
