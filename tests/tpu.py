"""TPU slices that exist only as descriptions: the real compiler targets them, and nothing can run on them."""

import pytest
from jax import Device
from jax.experimental import topologies

TOPOLOGIES = ("v5e:2x2", "v5p:2x2x1", "v6e:2x2", "tpu7x:2x2x1")


def tpu_devices(name: str) -> list[Device]:
    """The devices of a slice. Skips the test where there is no TPU compiler."""
    pytest.importorskip("libtpu", reason="libtpu, the TPU compiler, is not installed; the full scripts/test tries to")
    return list(topologies.get_topology_desc(name, "tpu").devices)
