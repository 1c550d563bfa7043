"""Opens a draft head's published tensors."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from jaxserve.config.model import DraftHead, ModelSpec
from jaxserve.core.messages import Weights
from jaxserve.families.base import WRAPPING
from jaxserve.families.heads import head_names, mtp_prefix
from jaxserve.hub.tensors import Tensor, from_safetensors
from jaxserve.hub.torch_file import TORCH_WEIGHTS, from_torch_file
from jaxserve.models.loader.published import Published
from jaxserve.models.loader.scaling import complete_scaling
from jaxserve.utils.errors import InvalidArgument

FOR_TRAINING = "t2d", "verifier_"  # what these EAGLE-3 tensors' names start with


class NoPredictionLayers(InvalidArgument):
    """The config has prediction layers and the weights do not, which is so once transformers has saved them."""


def open_head(weights: Weights, spec: ModelSpec) -> tuple[Published, ModelSpec]:
    """Returns the source, and the spec with what only the tensors can tell."""
    head = spec.draft_head
    assert head
    first = weights.shards[0]
    stored = from_torch_file(first) if first.endswith(TORCH_WEIGHTS) else from_safetensors(weights.shards)
    tensors = {WRAPPING.sub("", key): tensor for key, tensor in stored.items()}
    if head.form == "mtp":
        prefix = mtp_prefix(spec)
        if not (tensors := {key: tensor for key, tensor in tensors.items() if key.startswith(prefix)}):
            raise NoPredictionLayers(
                f"--speculative mtp needs prediction layers, and the weights have no tensor under {prefix[:-1]}"
            )
    else:
        tensors, head = _eagle3_tensors(tensors, head, spec)
    spec = replace(spec, draft_head=head)
    source = Published(tensors, head_names(spec), weights.scaling)
    return source, spec if spec.quantization == "none" else replace(spec, scaling=complete_scaling(source, spec))


def _eagle3_tensors(
    stored: Mapping[str, Tensor], head: DraftHead, spec: ModelSpec
) -> tuple[dict[str, Tensor], DraftHead]:
    tensors = {key: one for key, one in stored.items() if not key.startswith(FOR_TRAINING) and "inv_freq" not in key}
    has_outputs = "lm_head.weight" in tensors
    if (offsets := tensors.pop("d2t", None)) and has_outputs:
        tensors["d2t"] = _checked_offsets(offsets, spec.vocab_size)
    return tensors, replace(
        head,
        stored_layer="layers.0." if any(key.startswith("layers.0.") for key in tensors) else head.stored_layer,
        own_embedding="embed_tokens.weight" in tensors,
        outputs=head.outputs * has_outputs,
        mapped=has_outputs and (head.mapped or "d2t" in tensors),
    )


def _checked_offsets(offsets: Tensor, vocab_size: int) -> Tensor:
    """`d2t` has how far each draft token's id is above its own number. They are held as float32, which is exact."""
    if offsets.dtype not in ("I32", "I64") or len(offsets.shape) != 1 or offsets.shape[0] > vocab_size:
        raise InvalidArgument(f"d2t must be an integer for each draft token, and is {offsets.dtype} {offsets.shape}")
    values = offsets.read()
    ids = values + np.arange(len(values))
    if ((ids < 0) | (ids >= vocab_size)).any():
        raise InvalidArgument(f"d2t maps a draft token to an id outside the model's {vocab_size}")
    return Tensor(offsets.shape, "F32", lambda: values.astype(np.float32))
