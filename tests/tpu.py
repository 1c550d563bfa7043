"""TPU slices that exist only as descriptions: the real compiler targets them, and nothing can run on them."""

import pytest
from jax import Device
from jax.experimental import topologies
from jax.sharding import AbstractDevice, AbstractMesh

TOPOLOGIES = ("v5e:2x2", "v5p:2x2x1", "v6e:2x2", "tpu7x:2x2x1")
KINDS = dict(zip(TOPOLOGIES, (("TPU v5 lite", 1), ("TPU v5p", 2), ("TPU v6 lite", 1), ("TPU7x", 1)), strict=True))


def tpu_devices(name: str) -> list[Device]:
    """The devices of a slice. Skips the test where there is no TPU compiler."""
    pytest.importorskip("libtpu", reason="libtpu, the TPU compiler, is not installed; the full scripts/test tries to")
    return list(topologies.get_topology_desc(name, "tpu").devices)


def abstract_mesh(name: str) -> AbstractMesh:
    """One device of a slice's kind. That is enough to lower for it, which needs no TPU compiler."""
    return AbstractMesh((1,), ("device",), abstract_device=AbstractDevice(*KINDS[name], "tpu"))
