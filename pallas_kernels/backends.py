"""The record of which backend runs each op, and what follows from that for the code around the ops."""

from dataclasses import dataclass

from pallas_kernels import round_up
from pallas_kernels.paged_attention import Sizes


@dataclass(frozen=True)
class Kernels:
    """The backend of each op, under the op's name. It is chosen once, at start."""

    platform: str
    attention: str = "xla"
    gated_delta: str = "xla"
    grouped_matmul: str = "xla"
    four_bit_matmul: str = "xla"
    add_norm: str = "xla"
    attention_tiles: Sizes = ()  # the tile sizes that differ from the kernel's own

    @property
    def on_cpu(self) -> bool:
        """Whether the ops that are written in XLA take their CPU forms."""
        return self.platform == "cpu"

    @property
    def tiles_four_bit_weights(self) -> bool:
        """Whether 4-bit weights lie in the order that Hopper reads. It must outlast a change of backend."""
        return (
            self.platform == "gpu" or self.four_bit_matmul == "gpu-interpret" or self.grouped_matmul == "gpu-interpret"
        )

    @property
    def gathers_adapters(self) -> bool:
        """Whether banks of adapters have a CPU's layout. With an interpreter they have that of the chip."""
        return self.on_cpu and self.attention == "xla"

    @property
    def float32_qkv(self) -> bool:
        """Whether queries and keys stay in float32 through rope. On a GPU, rounding them first would cost a launch."""
        return self.attention.startswith("gpu")

    @property
    def stores_rope_angles(self) -> bool:
        """Whether rope's cosines and sines need a barrier, without which a CPU computes them again for each head."""
        return self.on_cpu

    def rope_key_lanes(self, size: int) -> int:
        """Returns the width of latent attention's rope key in a pool. A TPU's arrays have whole tiles of 128 lanes."""
        return round_up(size, 128) if self.platform == "tpu" else size

    @property
    def fused_add_norm(self) -> bool:
        """Whether `add_norm` is one kernel, which also sums the parts of a split matmul at no cost."""
        return self.add_norm != "xla"
