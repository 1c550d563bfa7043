"""What published checkpoints call each of the decoder's modules.

`a + b` stacks the outputs of two stored modules, `a | b` takes the first that is there, and `*` is an expert's number.
"""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from jaxserve.utils.errors import InvalidArgument, brief

WRAPPING = re.compile(r"^((model|language_model|transformer)\.)*")
NOT_TEXT = "visual.", "vision_tower.", "multi_modal_projector.", "mtp."  # the rest of a wrapper's weights
# Each of these holds weights in a form that we cannot read, or changes what the weight beside it means.
UNSUPPORTED_PARTS = {
    *("qweight", "weight_packed", "weight_g_idx", "weight_scale_2", "weight_global_scale", "pre_quant_scale"),
    *("SCB", "absmax", "lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B"),
}


def check_tensor_names(names: Iterable[str]) -> None:
    for name in names:
        if not UNSUPPORTED_PARTS.isdisjoint(name.split(".")) and not WRAPPING.sub("", name).startswith(NOT_TEXT):
            raise InvalidArgument(f"the weights have {brief(name)}, which is not supported")


class Names(NamedTuple):
    stem: Mapping[str, str]
    layer: Mapping[str, str]
    layers: str = "layers"  # what stands before a layer's number
    input_first: bool = False  # whether the layers' matrices are stored as [inputs, outputs]

    def changed(self, layer: Mapping[str, str]) -> "Names":
        return self._replace(layer={**self.layer, **layer})


LLAMA = Names(
    {"tokens": "embed_tokens", "norm": "norm", "head": "lm_head"},
    {
        "attention_norm": "input_layernorm",
        "attention.qkv": "self_attn.q_proj + self_attn.k_proj + self_attn.v_proj",
        "attention.query_norm": "self_attn.q_norm",
        "attention.key_norm": "self_attn.k_norm",
        "attention.out": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "mlp.up": "mlp.gate_proj + mlp.up_proj",
        "mlp.down": "mlp.down_proj",
    },
)

GEMMA = LLAMA.changed(
    {
        "after_attention_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "after_mlp_norm": "post_feedforward_layernorm",
    }
)

QWEN = LLAMA.changed(
    {
        "mlp.router": "mlp.gate",
        "mlp.experts_up": "mlp.experts.*.gate_proj + mlp.experts.*.up_proj | mlp.experts.gate_up_proj",
        "mlp.experts_down": "mlp.experts.*.down_proj | mlp.experts.down_proj",
        "mlp.shared.up": "mlp.shared_expert.gate_proj + mlp.shared_expert.up_proj",
        "mlp.shared.down": "mlp.shared_expert.down_proj",
        "mlp.shared_gate": "mlp.shared_expert_gate",
        "attention.inputs": "linear_attn.in_proj_qkv + linear_attn.in_proj_z",
        "attention.rates": "linear_attn.in_proj_b + linear_attn.in_proj_a",
        "attention.convolution": "linear_attn.conv1d",
        "attention.log_rate": "linear_attn.A_log",
        "attention.rate_offset": "linear_attn.dt_bias",
        "attention.gain": "linear_attn.norm",
        "attention.output": "linear_attn.out_proj",
    }
)

MIXTRAL = LLAMA.changed(
    {
        "mlp.router": "block_sparse_moe.gate | mlp.gate",
        "mlp.experts_up": "block_sparse_moe.experts.*.w1 + block_sparse_moe.experts.*.w3 | mlp.experts.gate_up_proj",
        "mlp.experts_down": "block_sparse_moe.experts.*.w2 | mlp.experts.down_proj",
    }
)

GPT2 = Names(
    {"tokens": "wte", "positions": "wpe", "norm": "ln_f", "head": "lm_head"},
    {
        "attention_norm": "ln_1",
        "attention.qkv": "attn.c_attn",
        "attention.out": "attn.c_proj",
        "mlp_norm": "ln_2",
        "mlp.up": "mlp.c_fc",
        "mlp.down": "mlp.c_proj",
    },
    layers="h",
    input_first=True,
)
