"""Reads the `adapter_config.json` of a PEFT adapter, and refuses what its weights alone could not reproduce."""

import math
import re
from typing import Any

import msgspec

from jaxserve.utils.errors import InvalidArgument, brief

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
MERGE_IT = "serve the adapter's folder as the model, which merges it"
# These bear only on training, or on which tensors the adapter has. PEFT gains variants often, so any other key that
# is set is refused.
HARMLESS = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "inference_mode", "runtime_config", "megatron_core"),
    *("r", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("modules_to_save", "use_dora", "fan_in_fan_out", "lora_dropout", "qalora_group_size", "ensure_weight_tying"),
    *("init_lora_weights", "eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
}
PLAIN_INITIALISATIONS = True, False, "gaussian", "eva", "orthogonal", "nora"  # the others rewrite the base's weights


class AdapterConfig(msgspec.Struct, frozen=True):
    """The values that applying a LoRA needs, under PEFT's names."""

    base_model_name_or_path: str | None = None
    revision: str | None = None  # the base model's
    lora_alpha: float = 8
    alpha_pattern: dict[str, float] | None = None  # by a regular expression for the end of a module's name
    use_rslora: bool = False
    target_parameters: tuple[str, ...] | None = None  # ends of the names of weights that are no module's, as experts'

    def factor(self, module: str, rank: int) -> float:
        """Returns what multiplies the product of a module's two matrices."""
        own = (alpha for end, alpha in (self.alpha_pattern or {}).items() if _ending(end).match(module))
        return next(own, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)


def parse_adapter_config(stored: dict[str, Any], name: str) -> AdapterConfig:
    where = f"the {ADAPTER_CONFIG} of {name}"
    if setting := _unsupported(stored):
        remedy = "serve what PEFT's merge_and_unload saves, if it can merge this adapter"
        raise InvalidArgument(f"{where} sets {brief(setting, 80)}, which is not supported; {remedy}")
    try:
        config = msgspec.convert(stored, AdapterConfig)
        for end in config.alpha_pattern or ():
            _ending(end)
    except (msgspec.ValidationError, re.error) as error:
        raise InvalidArgument(f"{where} is malformed: {error}") from None
    return config


def _unsupported(stored: dict[str, Any]) -> str | None:
    if stored.get("peft_type") != "LORA":
        return f"peft_type to {stored.get('peft_type')}"
    if stored.get("task_type") not in (None, "CAUSAL_LM"):
        return f"task_type to {stored['task_type']}"
    if stored.get("init_lora_weights", True) not in PLAIN_INITIALISATIONS:
        return f"init_lora_weights to {stored['init_lora_weights']}"
    known = HARMLESS.union(AdapterConfig.__struct_fields__)
    return next((key for key, value in stored.items() if value and key not in known), None)


def _ending(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(.*\.)?({pattern})$")
