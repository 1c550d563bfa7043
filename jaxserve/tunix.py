"""Lets Tunix's learners take their rollouts from an `LLM`. It needs the `tunix` extra."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from tunix.generate.tokenizer_adapter import TokenizerAdapter
from tunix.rl.rollout.base_rollout import BaseRollout, RolloutConfig, RolloutOutput

from jaxserve.core.params import SamplingParams
from jaxserve.llm import LLM
from jaxserve.utils.errors import InvalidArgument

# The parameters of Tunix's Llama 3, Qwen2 and dense Qwen3: each one's Hugging Face name, and how many of its leading
# axes are inputs, if it is stored with those first.
NAMES = {
    r"embedder\.input_embedding": ("model.embed_tokens.weight", 0),
    r"final_norm\.w": ("model.norm.weight", 0),
    r"lm_head\.w": ("lm_head.weight", 1),
    r"(layers\.\d+\.\w+_layernorm)\.w": (r"model.\1.weight", 0),
    r"(layers\.\d+)\.attn\.([qkv]_proj)\.w": (r"model.\1.self_attn.\2.weight", 1),
    r"(layers\.\d+)\.attn\.o_proj\.w": (r"model.\1.self_attn.o_proj.weight", 2),
    r"(layers\.\d+)\.attn\.([qkv])_bias": (r"model.\1.self_attn.\2_proj.bias", 0),
    r"(layers\.\d+)\.attn\.([qk]_norm)\.w": (r"model.\1.self_attn.\2.weight", 0),
    r"(layers\.\d+\.mlp\.(?:gate|up|down)_proj)\.kernel": (r"model.\1.weight", 1),
}


class Rollout(BaseRollout):
    """Give `functools.partial(Rollout, checkpoint=..., **options)` to a `ClusterConfig` as its `rollout_engine`.

    `checkpoint` has the config and the tokenizer, and the `options` are those of `LLM`. The weights are the actor's.
    """

    def __init__(
        self,
        *,
        checkpoint: str | PathLike[str],
        rollout_actor: nnx.Module,
        tokenizer: Any,
        mesh: jax.sharding.Mesh,
        rollout_config: RolloutConfig | Mapping[Any, RolloutConfig],
        **options: Any,
    ) -> None:
        self._tokenizer = tokenizer if isinstance(tokenizer, TokenizerAdapter) else TokenizerAdapter(tokenizer)
        configs = list(rollout_config.values()) if isinstance(rollout_config, Mapping) else [rollout_config]
        seed = configs[0].seed
        defaults = {
            "tensor_parallel_size": mesh.size,
            "generation_config": "vllm",  # so that only the rollout's config shapes the policy
            "seed": None if seed is None else int(jax.random.bits(_as_key(seed))),
        }
        self.llm = LLM(checkpoint, devices=list(mesh.devices.flat), **defaults | options)
        self.update_params(nnx.state(rollout_actor, nnx.Param))

    def generate(self, prompts: list[str], rollout_config: RolloutConfig, **kwargs: Any) -> RolloutOutput:
        config = rollout_config
        prompt_ids = [self.llm.tokenize(prompt) for prompt in prompts]
        if (longest := max(map(len, prompt_ids))) > config.max_prompt_length:
            raise InvalidArgument(
                f"a prompt has {longest} tokens; raise max_prompt_length from {config.max_prompt_length}"
            )
        params = SamplingParams(
            max_tokens=config.max_tokens_to_generate,
            temperature=config.temperature,
            top_p=config.top_p,
            top_k=max(config.top_k or 0, 0),
            stop_token_ids=config.eos_tokens or [self.eos_id()],
            ignore_eos=True,
            logprobs=0,
        )
        outputs = self.llm.generate(prompt_ids, params, progress=False)
        return RolloutOutput(
            text=[output.text for output in outputs],
            logits=None,
            tokens=self._padded([output.token_ids for output in outputs], config.max_tokens_to_generate),
            left_padded_prompt_tokens=self._padded(prompt_ids, config.max_prompt_length, on_left=True),
            logprobs=[[entry.logprob for entry in output.logprobs] for output in outputs],
        )

    def _padded(self, rows: Sequence[list[int]], width: int, *, on_left: bool = False) -> jax.Array:
        pairs = ((row, [self.pad_id()] * (width - len(row))) for row in rows)
        return jnp.array([padding + row if on_left else row + padding for row, padding in pairs], jnp.int32)

    def get_per_token_logps(
        self, prompt_tokens: jax.Array, completion_tokens: jax.Array, completion_mask: jax.Array | None = None
    ) -> jax.Array:
        """Returns the engine's logprobs, `[rows, completion tokens]`. Those that Tunix takes for padding are 0."""
        completions = np.asarray(completion_tokens)
        kept = completions != self.pad_id() if completion_mask is None else np.asarray(completion_mask, bool)
        prompts = [row[row != self.pad_id()].tolist() for row in np.asarray(prompt_tokens)]
        whole = [prompt + row[own].tolist() for prompt, row, own in zip(prompts, completions, kept, strict=True)]
        outputs = self.llm.generate(whole, SamplingParams(max_tokens=1, prompt_logprobs=0), progress=False)
        logprobs = np.zeros(completions.shape, np.float32)
        for row, (prompt, output) in enumerate(zip(prompts, outputs, strict=True)):
            logprobs[row, kept[row]] = [entry.logprob for entry in output.prompt_logprobs[len(prompt) :]]
        return jnp.asarray(logprobs)

    def update_params(self, params: nnx.State, filter_types: tuple[Any, ...] | None = None) -> None:
        """Sends a layer at a time, so that the devices never hold a transposed copy of the whole model."""
        layers: dict[object, dict[str, jax.Array]] = defaultdict(dict)
        for path, param in nnx.to_flat_state(params):
            layers[path[1] if path[0] == "layers" else None][".".join(map(str, path))] = param.get_value()
        version = self.llm.weights_version + 1
        for arrays in layers.values():
            self.llm.update_weights(dict(map(_as_published, arrays, arrays.values())), version=version)

    def pad_id(self) -> int:
        return int(self._tokenizer.pad_id())

    def eos_id(self) -> int:
        return int(self._tokenizer.eos_id())

    def model(self) -> None:
        """There is no model that the actor could share, which tells a learner to send the weights after each step."""


def _as_key(seed: Any) -> jax.Array:
    """Tunix takes a number or a key."""
    is_number = jnp.ndim(seed) == 0 and jnp.issubdtype(jnp.asarray(seed).dtype, jnp.integer)
    return jax.random.key(seed) if is_number else seed


def _as_published(name: str, array: jax.Array) -> tuple[str, jax.Array]:
    for pattern, (published, input_axes) in NAMES.items():
        if match := re.fullmatch(pattern, name):
            inputs = int(np.prod(array.shape[:input_axes]))
            return match.expand(published), array.reshape(inputs, -1).T if input_axes else array
    raise InvalidArgument(f"the actor has {name}; jaxserve takes Tunix's Llama 3, Qwen2 and dense Qwen3, with no LoRA")
