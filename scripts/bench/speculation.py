"""Servers with --speculative beside one without, taking turns. Other arguments go to all.

One stream edits a text, and one writes freely. The saturated load is 64 streams that sample from a flattened
distribution, so that their drafts fail. Exits 1 if any proposer costs over 5%, or `ngram` misses a target.
"""

import argparse
import random
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors.numpy import save_file

from jaxserve import Client, SamplingParams
from scripts.bench.configs import write_config
from scripts.bench.load import random_prompt
from scripts.bench.server import Server

CODE = """def total_price(items, discount):
    total = 0
    for item in items:
        if item.count > 0:
            total += item.count * item.price
    if total > 100:
        total -= discount
    return round(total, 2)


def cheapest(items):
    best = None
    for item in items:
        if best is None or item.price < best.price:
            best = item
    return best
"""
EDIT = f"Repeat this code, with `items` renamed to `goods`.\n\n```python\n{CODE}```"
FAILING = "failing"  # names a draft model of random weights
LEAST = 0.95  # of the speed without drafts
GREEDY = SamplingParams(temperature=0, max_tokens=96, ignore_eos=True)


class Load(NamedTuple):
    prompts: Sequence[Any]
    params: Sequence[SamplingParams]
    speed: float = 0  # the targets of `ngram`
    tokens_a_step: float = 0


def loads() -> dict[str, Load]:
    generator = random.Random(0)
    wild = [SamplingParams(temperature=5, seed=seed, max_tokens=48, ignore_eos=True) for seed in range(64)]
    return {
        "Editing": Load([[{"role": "user", "content": EDIT}]], [GREEDY], 1.5, 2),
        "Free writing": Load([[{"role": "user", "content": "Explain why the sky is blue."}]], [GREEDY]),
        "Saturated": Load([random_prompt(generator, 8) for _ in wild], wild),
    }


def write_failing_model(folder: Path) -> str:
    """Writes a draft model of random weights for SmolLM2-135M, with over a third of its weights."""
    hidden, inner, layers = 576, 1536, 6
    config = {"model_type": "llama", "vocab_size": 49152, "hidden_size": hidden, "intermediate_size": inner}
    config |= {"num_hidden_layers": layers, "num_attention_heads": 9, "num_key_value_heads": 3}
    shapes = {f"self_attn.{one}_proj": (hidden if one in "qo" else hidden // 3, hidden) for one in "qkvo"}
    shapes |= {"mlp.gate_proj": (inner, hidden), "mlp.up_proj": (inner, hidden), "mlp.down_proj": (hidden, inner)}
    vectors = dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (hidden,))
    stored = {f"layers.{layer}.{name}": shape for layer in range(layers) for name, shape in (shapes | vectors).items()}
    stored |= {"embed_tokens": (49152, hidden), "norm": (hidden,)}
    generator = np.random.default_rng(0)
    tensors = {f"{name}.weight": generator.standard_normal(shape, np.float32) for name, shape in stored.items()}
    save_file(tensors, folder / "model.safetensors")
    return str(write_config(folder, config | {"tie_word_embeddings": True}))


def measure(client: Client, load: Load) -> tuple[float, float]:
    """Output tokens a second, prompts included, and a stream's tokens a step."""
    steps, began = client.stats().steps, time.perf_counter()
    outputs = client.generate(load.prompts, load.params, cache_salt=str(time.time_ns()), progress=False)
    seconds, tokens = time.perf_counter() - began, sum(len(output.token_ids) for output in outputs)
    return tokens / seconds, tokens / len(outputs) / (client.stats().steps - steps)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--speculative", action="append", help=f"may be repeated, and may be `{FAILING}`")
    parser.add_argument("--load", action="append", choices=loads())
    parser.add_argument("--rounds", type=int, default=3)
    arguments, options = parser.parse_known_args()
    names = arguments.speculative or ["ngram"]
    missed = False
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        flags = [("--speculative", write_failing_model(folder) if name == FAILING else name) for name in names]
        servers = [stack.enter_context(Server(*options, *own)) for own in ((), *flags)]
        clients = [stack.enter_context(Client(server.address)) for server in servers]
        print("| Drafts from | Load | Tokens a second without | With | Ratio | Tokens a step |\n" + "|---" * 6 + "|")
        for title in arguments.load or loads():
            load = loads()[title]
            rounds = [[measure(client, load) for client in clients] for _ in range(arguments.rounds)]
            (base, _), *best = map(max, zip(*rounds, strict=True))
            for name, (rate, each) in zip(names, best, strict=True):
                print(f"| {name} | {title} | {base:.1f} | {rate:.1f} | {rate / base:.2f} | {each:.2f} |", flush=True)
                missed |= rate / base < LEAST
                missed |= name == "ngram" and (rate / base < load.speed or each < load.tokens_a_step)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
