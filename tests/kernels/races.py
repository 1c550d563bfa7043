"""The faults that Pallas's interpreters find. JAX 0.11 prints a race and goes on, while JAX 0.12 logs it and raises."""

import re
from contextlib import suppress

import jax
import pytest
from jax._src.pallas.mosaic_gpu.interpret.interpret_pallas_call import reset_gpu_interpret_mode_state
from jax.errors import JaxRuntimeError
from jax.experimental.pallas.tpu import reset_tpu_interpret_mode_state

RACE = "RACE DETECTED"
UNAWAITED_COPY = "non-zero count"  # which every version only prints


@pytest.fixture(autouse=True)
def no_races(capfd):
    """Fails every test of a file that imports it, if a kernel raced. The attention kernels' tests plant races."""
    yield
    jax.effects_barrier()
    assert RACE not in capfd.readouterr().out


def find_faults(run, capture, caplog):
    """Returns the faults of the kernels that `run` interprets, and leaves the interpreters fit for the next test."""
    try:
        jax.block_until_ready(run())
        jax.effects_barrier()
    except JaxRuntimeError:
        if RACE not in caplog.text:  # the error itself may be that of another thread, which was only stopped
            raise
        with suppress(JaxRuntimeError):
            jax.effects_barrier()  # or the next test's would raise the same error
        reset_gpu_interpret_mode_state()
        reset_tpu_interpret_mode_state()
    return set(re.findall(f"{RACE}|{UNAWAITED_COPY}", capture.readouterr().out + caplog.text))
