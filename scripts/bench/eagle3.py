"""Trains a small EAGLE-3 head for SmolLM2-135M-Instruct, serves it, and reports its acceptance on held-out prompts.

The model answers some questions, and the head learns the model's distributions from the states of those answers. The
head's forward pass is written out here, apart from the server's, so drafts are accepted only if the two agree. Exits 1
if the trained head is seldom right, or changes the output.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from safetensors.numpy import save_file

from jaxserve import LLM, SamplingParams
from jaxserve.core.defaults import RIDGE_TOKENS
from jaxserve.core.plan import Plan, Result
from jaxserve.scheduler.drafts import DraftPlanner

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HIDDEN, HEADS, HEAD_DIM, MLP, VOCAB, DRAFT_VOCAB = 576, 9, 64, 768, 49152, 3072
CONFIG = {
    "architectures": ["LlamaForCausalLMEagle3"],
    "model_type": "llama",
    "num_hidden_layers": 1,
    "hidden_size": HIDDEN,
    "num_attention_heads": HEADS,
    "num_key_value_heads": HEADS,
    "intermediate_size": MLP,
    "vocab_size": VOCAB,
    "draft_vocab_size": DRAFT_VOCAB,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "fc_norm": True,
    "eagle_config": {"eagle_aux_hidden_state_layer_ids": [9, 20, 29]},
}
OPTIONS: dict[str, Any] = {"dtype": "float32", "max_num_seqs": 64, "max_num_batched_tokens": 64, "num_pages": 512}
OPTIONS |= {"max_model_len": 128, "prefix_caching": False, "num_speculative_tokens": 3}
GREEDY = SamplingParams(temperature=0, max_tokens=80)
LENGTH = 104  # of a training sequence, in tokens
BATCH = 4
LEAST_ACCEPTANCE = 0.15  # of first drafts; a head that is served wrongly gets about none

QUESTIONS = (
    *("Explain what {} is.", "Why is {} important?", "Give three facts about {}.", "How can I learn about {}?"),
    *("What is the history of {}?", "Describe {} to a child.", "What are the benefits of {}?"),
    *("Write a short essay about {}.", "What are the main challenges in {}?", "How does {} affect daily life?"),
)
TOPICS = [
    "gardening",
    "astronomy",
    "chess",
    "cooking",
    "democracy",
    "electricity",
    "friendship",
    "geology",
    "hiking",
    "inflation",
    "jazz",
    "knitting",
    "language",
    "medicine",
    "nutrition",
    "painting",
    "photography",
    "poetry",
    "recycling",
    "sailing",
    "sleep",
    "statistics",
    "swimming",
    "teaching",
    "travel",
    "weather",
    "writing",
    "yoga",
    "architecture",
    "banking",
    "biology",
    "chemistry",
    "cycling",
    "dancing",
    "engineering",
    "farming",
    "football",
    "genetics",
    "gravity",
    "insurance",
    "journalism",
    "law",
    "marketing",
    "meditation",
    "music",
    "philosophy",
    "programming",
    "psychology",
    "robotics",
    "running",
]

type Weights = dict[str, Any]


class Examples(NamedTuple):
    tokens: Any  # [sequences, LENGTH + 2]
    features: Any  # [sequences, LENGTH + 2, 3, hidden]; the last of the three gives the model's logits
    answered: Any  # [sequences, LENGTH + 2], whether a position's successor is a token of the answer


def chats(topics: Sequence[str], count: int) -> list[list[dict[str, str]]]:
    texts = random.Random(0).sample([question.format(topic) for question in QUESTIONS for topic in topics], count)
    return [[{"role": "system", "content": "Help."}, {"role": "user", "content": text}] for text in texts]


class Served:
    """The model with a head. It keeps the states that the head reads, and counts how its drafts fare."""

    def __init__(self, head: Path) -> None:
        self.llm = LLM(MODEL, speculative=str(head), **OPTIONS)
        assert self.llm._stepper
        self.engine = self.llm._stepper.engine
        self.runner: Any = self.engine._executor
        self._sample = self.runner.sample
        setattr(self.runner, "sample", self.sample)  # noqa: B010 - mypy allows no assignment to a method
        self.counts: Counter[str] = Counter()
        self.features: defaultdict[tuple[int, ...], Any] = defaultdict(lambda: np.zeros((128, 3, HIDDEN), "f"))
        self._drafts: dict[int, Sequence[int]] = {}

    def sample(self, plan: Plan, activations: Any, masks: Any = None) -> Callable[[], list[Result]]:
        features = np.stack(self.runner.target.tapped.features, axis=1)
        positions = np.asarray(activations.batch.token_position)
        first = 0
        for row in plan.rows:
            own = slice(first, first := first + row.size)
            self.features[tuple(row.spec.prompt)][positions[own]] = features[own]
        results = self._sample(plan, activations, masks)()
        for row, result in zip(plan.rows, results, strict=True):
            if result.tokens and row.start >= len(row.spec.prompt):
                self.counts.update(decodes=1, tokens=len(result.tokens), tried=row.drafts)
                if drafts := self._drafts.get(row.spec.id):
                    self.counts.update(firsts=1, right=drafts[0] == result.tokens[0])
            self._drafts[row.spec.id] = result.drafts
        return lambda: results

    def examples(self, prompts: Any) -> Examples:
        outputs = self.llm.generate(prompts, GREEDY, progress=False)
        size = LENGTH + 2
        tokens = np.zeros((len(outputs), size), np.int32)
        answered = np.zeros(tokens.shape, bool)
        for number, output in enumerate(outputs):
            own = [*output.prompt_token_ids, *output.token_ids][:size]
            tokens[number, : len(own)] = own
            answered[number, len(output.prompt_token_ids) - 1 : len(own) - 1] = True
        features = np.stack([self.features[tuple(output.prompt_token_ids)][:size] for output in outputs])
        return Examples(tokens, features, answered)

    def report(self, title: str, prompts: Any) -> tuple[float, list[list[int]]]:
        """Steps are priced as an accelerator's, since a CPU gains only from drafts that are nearly always right."""
        shapes = replace(self.engine.ready.shapes, ridge_tokens=RIDGE_TOKENS["gpu"])
        self.engine.scheduler._drafts = DraftPlanner(shapes, paced=False)
        self.counts.clear()
        outputs = self.llm.generate(prompts, GREEDY, progress=False)
        counts = self.counts
        first = counts["right"] / counts["firsts"]
        accepted = f"{counts['tokens'] - counts['decodes']} of {counts['tried']}"
        each = counts["tokens"] / counts["decodes"]
        print(f"| {title} | {first:.1%} of {counts['firsts']} | {accepted} | {each:.2f} |", flush=True)
        return first, [output.token_ids for output in outputs]


def initial_weights() -> Weights:
    """A token enters EAGLE-3 only through attention, so that starts by passing each position its own embedding."""
    generator = np.random.default_rng(0)

    def noise(outputs: int, inputs: int, scale: float) -> Any:
        return generator.normal(0, scale / inputs**0.5, (outputs, inputs))

    weights: Weights = {f"midlayer.self_attn.{one}_proj": np.eye(HIDDEN, 2 * HIDDEN) for one in "qkv"}
    weights |= {"midlayer.self_attn.o_proj": np.eye(HIDDEN), "fc": noise(HIDDEN, 3 * HIDDEN, 0.3)}
    weights |= {f"midlayer.mlp.{one}_proj": noise(MLP, HIDDEN, 1) for one in ("gate", "up")}
    weights["midlayer.mlp.down_proj"] = noise(HIDDEN, MLP, 0.3)
    norms = [f"midlayer.{one}" for one in ("hidden_norm", "input_layernorm", "post_attention_layernorm")]
    weights |= dict.fromkeys([*norms, *(f"fc_norm.{number}" for number in range(3))], np.ones(HIDDEN))
    weights["norm"] = np.full(HIDDEN, 0.7)
    return {name: values.astype(np.float32) for name, values in weights.items()}


def save(folder: Path, weights: Weights, ids: Any, output: Any) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG, indent=2))
    tensors = {f"{name}.weight": np.array(values) for name, values in (weights | {"lm_head": output}).items()}
    save_file(tensors | {"d2t": ids - np.arange(len(ids))}, folder / "model.safetensors")
    return folder


def norm(x: Array, weight: Array) -> Array:
    return x * weight * jax.lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + 1e-5)


def rotate(x: Array, offset: int) -> Array:
    angles = (offset + np.arange(LENGTH))[:, None, None] * 10000.0 ** -np.linspace(0, 1, HEAD_DIM // 2, endpoint=False)
    first, second = jnp.split(x, 2, axis=-1)
    cos, sin = np.cos(angles), np.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def two_drafts(weights: Weights, embedded: Array, features: Array) -> list[Array]:
    """Returns the normed outputs for each position's first draft, and for a second that is made from the first's state.

    The second sees the KV of first drafts up to its position, and then its own.
    """

    def linear(name: str, x: Array) -> Array:
        product: Array = x @ weights[f"midlayer.{name}_proj"].T
        return product

    normed = [norm(features[:, :LENGTH, number], weights[f"fc_norm.{number}"]) for number in range(3)]
    states = jnp.concatenate(normed, axis=-1) @ weights["fc"].T
    outputs = []
    for step in range(2):
        token = norm(embedded[:, 1 + step : 1 + step + LENGTH], weights["midlayer.input_layernorm"])
        x = jnp.concatenate([token, norm(states, weights["midlayer.hidden_norm"])], axis=-1)
        queries, keys, values = (linear(f"self_attn.{one}", x).reshape(-1, LENGTH, HEADS, HEAD_DIM) for one in "qkv")
        queries, keys = rotate(queries, step) / HEAD_DIM**0.5, rotate(keys, step)
        if step == 0:
            first_keys, first_values = keys, values
        scores = jnp.where(np.tri(LENGTH, dtype=bool), jnp.einsum("bqhd,bkhd->bhqk", queries, first_keys), -1e9)
        own = jnp.einsum("bqhd,bqhd->bhq", queries, keys)[..., None] - 1e9 * (step == 0)
        shares = jax.nn.softmax(jnp.concatenate([scores, own], axis=-1))
        mixed = jnp.einsum("bhqk,bkhd->bqhd", shares[..., :-1], first_values) + shares[..., -1].mT[..., None] * values
        states += linear("self_attn.o", mixed.reshape(states.shape))
        x = norm(states, weights["midlayer.post_attention_layernorm"])
        states += linear("mlp.down", jax.nn.silu(linear("mlp.gate", x)) * linear("mlp.up", x))
        outputs.append(norm(states, weights["norm"]))
    return outputs


def train(examples: Examples, embedding: Any, final_norm: Any, output: Any, steps: int) -> Weights:
    """The output matrix is the model's own rows for the draft vocabulary, and is not trained."""
    schedule = optax.warmup_cosine_decay_schedule(0, 2.5e-3, steps // 10, steps)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adam(schedule, b2=0.95))

    def loss(weights: Weights, output: Array, embedded: Array, features: Array, answered: Array) -> Array:
        wanted = jax.nn.softmax(norm(features[:, :, -1], final_norm) @ output.T)
        total = jnp.zeros(())
        for step, normed in enumerate(two_drafts(weights, embedded, features)):
            later = slice(1 + step, 1 + step + LENGTH)
            losses = optax.softmax_cross_entropy(normed @ output.T, wanted[:, later])
            total += 0.5**step * losses.mean(where=answered[:, later])
        return total

    @jax.jit
    def update(weights: Weights, state: Any, *batch: Array) -> tuple[Any, Any, Array]:
        value, gradients = jax.value_and_grad(loss)(weights, *batch)
        changes, state = optimizer.update(gradients, state)
        return optax.apply_updates(weights, changes), state, value

    weights = initial_weights()
    state = optimizer.init(weights)
    generator = np.random.default_rng(0)
    order = np.concatenate([generator.permutation(len(examples.tokens)) for _ in range(steps)])
    for step in range(steps):
        tokens, features, answered = (part[order[step * BATCH : (step + 1) * BATCH]] for part in examples)
        weights, state, value = update(weights, state, output, embedding[tokens], features, answered)
        if step % 50 == 0 or step == steps - 1:
            print(f"step {step}: loss {value:.2f}", file=sys.stderr, flush=True)
    return weights


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--answers", type=int, default=192, help="how many the head is trained on, at most 420")
    parser.add_argument("--steps", type=int, default=260)
    parser.add_argument("--out", type=Path, metavar="FOLDER", help="where to keep the trained head")
    arguments = parser.parse_args()
    held_out = chats(TOPICS[::7], 16)
    with tempfile.TemporaryDirectory() as scratch:
        output = np.random.default_rng(0).normal(size=(DRAFT_VOCAB, HIDDEN)).astype(np.float32)
        served = Served(save(Path(scratch, "initial"), initial_weights(), np.arange(DRAFT_VOCAB), output))
        print("| Head | First drafts that were right | Drafts accepted | Tokens a step |\n|---|---|---|---|")
        _, plain = served.report("Untrained", held_out)
        examples = served.examples(chats([topic for topic in TOPICS if topic not in TOPICS[::7]], arguments.answers))
        print(
            f"{examples.answered.sum()} tokens to train on, after {time.process_time():.0f} s of CPU", file=sys.stderr
        )
        stem = served.runner.target.model.stem
        embedding, final_norm = np.array(stem.tokens.weight[...]), np.array(stem.norm.weight[...])
        seen = np.bincount(examples.tokens[:, 1:][examples.answered[:, :-1]], minlength=VOCAB)
        ids = np.sort(np.argsort(-seen, kind="stable")[:DRAFT_VOCAB])  # of unseen tokens, low ids are the common ones
        weights = train(examples, embedding, final_norm, embedding[ids], arguments.steps)
        trained = save(arguments.out or Path(scratch, "trained"), weights, ids, embedding[ids])
        acceptance, drafted = Served(trained).report("Trained", held_out)
    same = sum(one == other for one, other in zip(plain, drafted, strict=True))
    print(f"{same} of {len(plain)} answers are the same with both heads. It took {time.process_time():.0f} s of CPU.")
    return int(acceptance < LEAST_ACCEPTANCE or same < len(plain))


if __name__ == "__main__":
    sys.exit(main())
