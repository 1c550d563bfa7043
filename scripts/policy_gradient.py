"""Teaches a GPT-2 to write in capitals, by policy gradient with optax and rollouts from `LLM`.

    python -m scripts.policy_gradient

Each step samples a group of rollouts for each prompt, and moves the model toward those that beat their group's mean
reward. The trainer is the plain JAX below, whose arrays have Hugging Face's names, so `update_weights` takes them as
they are. The run fails if the trainer's logprobs part from the engine's, or if the reward does not rise.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from huggingface_hub import snapshot_download
from safetensors.flax import load_file

from jaxserve import LLM, Output, SamplingParams

PROMPTS = ["The sign on the door said:", "Breaking news:", "She turned and shouted,", "The title of the book is"]
TOLERANCE = 2e-3  # between the trainer's logprobs and the engine's, in float32

type Weights = dict[str, jax.Array]


class Batch(NamedTuple):
    ids: np.ndarray  # [rollouts, positions]: a prompt, its rollout, and padding
    positions: np.ndarray  # [rollouts, tokens]: where the sampled tokens are among those
    advantages: np.ndarray  # [rollouts]


class Report(NamedTuple):
    reward: float
    logprob_gap: float


def reward(text: str) -> float:
    return sum("A" <= character <= "Z" for character in text) / max(len(text), 1)


def token_logprobs(config: dict[str, Any], weights: Weights, batch: Batch) -> jax.Array:
    """Runs GPT-2, and returns the logprob of each sampled token."""

    def norm(x: jax.Array, name: str) -> jax.Array:
        variance = x.var(-1, keepdims=True) + config.get("layer_norm_epsilon", 1e-5)
        x = (x - x.mean(-1, keepdims=True)) / jnp.sqrt(variance)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def linear(x: jax.Array, name: str) -> jax.Array:
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["wte.weight"][batch.ids] + weights["wpe.weight"][: batch.ids.shape[1]]
    for layer in (f"h.{number}" for number in range(config["n_layer"])):
        fused = linear(norm(x, f"{layer}.ln_1"), f"{layer}.attn.c_attn")
        query, key, value = jnp.unstack(fused.reshape(*x.shape[:2], 3, config["n_head"], -1), axis=2)
        attended = jax.nn.dot_product_attention(query, key, value, is_causal=True)
        x += linear(attended.reshape(x.shape), f"{layer}.attn.c_proj")
        x += linear(jax.nn.gelu(linear(norm(x, f"{layer}.ln_2"), f"{layer}.mlp.c_fc")), f"{layer}.mlp.c_proj")
    rows = jnp.arange(len(x))[:, None]
    logits = norm(x[rows, batch.positions - 1], "ln_f") @ weights["wte.weight"].T
    return -optax.softmax_cross_entropy_with_integer_labels(logits, batch.ids[rows, batch.positions])


def make_batch(outputs: Sequence[Output], rewards: np.ndarray) -> Batch:
    samples = [sample for output in outputs for sample in output.samples]
    rows = [[*sample.prompt_token_ids, *sample.token_ids] for sample in samples]
    width = max(map(len, rows))
    advantages = (rewards - rewards.mean(axis=1, keepdims=True)) / (rewards.std(axis=1, keepdims=True) + 1e-4)
    return Batch(
        np.array([row + [0] * (width - len(row)) for row in rows]),
        np.array([len(sample.prompt_token_ids) + np.arange(len(sample.token_ids)) for sample in samples]),
        advantages.ravel(),
    )


def load(folder: Path) -> tuple[Weights, Weights]:
    """Returns the weights to train, and the embeddings, which stay as they are."""
    stored = {
        name.removeprefix("transformer."): array for name, array in load_file(folder / "model.safetensors").items()
    }
    trained = {name: array for name, array in stored.items() if name.split(".")[0] in ("h", "ln_f") and array.ndim < 3}
    return trained, {name: stored[name] for name in ("wte.weight", "wpe.weight")}


def train(llm: LLM, folder: Path, steps: int, group: int, tokens: int, learning_rate: float) -> list[Report]:
    config = json.loads((folder / "config.json").read_text())
    weights, embeddings = load(folder)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(learning_rate))
    state = optimizer.init(weights)

    @partial(jax.jit, donate_argnums=(0, 1))
    def learn(weights: Weights, state: Any, embeddings: Weights, batch: Batch) -> tuple[Weights, Any, jax.Array]:
        def loss(weights: Weights) -> tuple[jax.Array, jax.Array]:
            with jax.default_matmul_precision("highest"):  # an accelerator would otherwise round the inputs
                logprobs = token_logprobs(config, weights | embeddings, batch)
            return -(batch.advantages[:, None] * logprobs).mean(), logprobs

        gradients, logprobs = jax.grad(loss, has_aux=True)(weights)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(weights, updates), state, logprobs

    params = SamplingParams(n=group, max_tokens=tokens, temperature=1, ignore_eos=True, logprobs=0)
    reports = []
    for _ in range(steps):
        outputs = llm.generate(PROMPTS, params, progress=False)
        rewards = np.array([[reward(sample.text) for sample in output.samples] for output in outputs])
        weights, state, logprobs = learn(weights, state, embeddings, make_batch(outputs, rewards))
        llm.update_weights(weights)

        sampled = [[entry.logprob for entry in sample.logprobs] for output in outputs for sample in output.samples]
        reports.append(report := Report(float(rewards.mean()), float(np.abs(np.array(sampled) - logprobs).max())))
        figures = f"reward {report.reward:.3f}  logprob gap {report.logprob_gap:.1e}"
        print(f"version {outputs[0].weights_version:3}  {figures}  {outputs[0].text!r}", flush=True)
    return reports


def main(arguments: Sequence[str] | None = None) -> list[Report]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2's id or folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--group", type=int, default=6, help="how many rollouts each prompt gets")
    parser.add_argument("--tokens", type=int, default=6, help="the length of a rollout")
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args(arguments)
    if not (folder := Path(given.model)).is_dir():
        folder = Path(snapshot_download(given.model, allow_patterns=["*.json", "merges.txt", "model.safetensors"]))

    rollouts = len(PROMPTS) * given.group
    context = 32 + given.tokens
    with LLM(
        folder,
        dtype="float32",
        generation_config="vllm",  # a model's own top_k would make the rollouts come from another policy
        seed=given.seed,
        max_num_seqs=rollouts,
        max_num_batched_tokens=rollouts,
        max_model_len=context,
        page_size=16,
        num_pages=rollouts * (context // 16 + 1),  # which leaves the rest of the memory to the trainer
    ) as llm:
        reports = train(llm, folder, given.steps, given.group, given.tokens, given.learning_rate)

    quarter = max(len(reports) // 4, 1)
    first, last = (np.mean([report.reward for report in part]) for part in (reports[:quarter], reports[-quarter:]))
    gap = max(report.logprob_gap for report in reports)
    print(f"The reward went from {first:.3f} to {last:.3f}, and the logprobs agreed within {gap:.1e}.")
    if not (gap <= TOLERANCE and last > first):
        sys.exit(f"The reward must rise, and the logprobs must agree within {TOLERANCE}.")
    return reports


if __name__ == "__main__":
    main()
