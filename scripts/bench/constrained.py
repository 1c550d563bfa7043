"""Constrained output from a real model over gRPC: whether it validates, and what it costs.

Other arguments go to `jaxserve serve`. Exits 1 if a completed output breaks its schema, or the rate misses its target.
"""

import argparse
import json
import random
import sys
import time
from dataclasses import replace

import jsonschema

from jaxserve import Chat, Client, SamplingParams
from scripts.bench.load import random_prompt
from scripts.bench.schemas import Schema, varied_schemas
from scripts.bench.server import Server

TARGET = 0.9
STREAMS, TOKENS = 32, 96
RECORD = {"type": "object", "properties": {"name": {"type": "string", "maxLength": 30}, "age": {"type": "integer"}}}
ENDLESS = {"type": "array", "items": RECORD | {"required": ["name", "age"]}, "minItems": TOKENS}
TOOL = {"name": "fill_in", "description": "Fills in the form"}


def is_valid(text: str, schema: Schema) -> bool:
    checker = jsonschema.Draft202012Validator
    return checker(schema, format_checker=checker.FORMAT_CHECKER).is_valid(json.loads(text))


def validate(client: Client, count: int) -> bool:
    """Every tenth schema is also the one argument of a forced call."""
    schemas, ask = varied_schemas(count), [{"role": "user", "content": "Give an example, as JSON."}]
    params = [
        SamplingParams(json_schema=one, seed=seed, temperature=1, max_tokens=256) for seed, one in enumerate(schemas)
    ]
    outputs = client.generate([ask] * count, params)
    answers = [(out.text, one) for out, one in zip(outputs, schemas, strict=True) if out.finish_reason == "stop"]
    forms = [
        {"properties": {"a": one}, "required": ["a"], "$defs": one["$defs"], "additionalProperties": False}
        for one in schemas[::10]
    ]
    chats = [
        Chat(ask, tools=[tool], tool_choice=tool)
        for tool in ({"function": TOOL | {"parameters": one}} for one in forms)
    ]
    outputs = client.generate(chats, SamplingParams(seed=0, temperature=1, max_tokens=256))
    calls = [
        (out.tool_calls[0].arguments, one)
        for out, one in zip(outputs, forms, strict=True)
        if out.finish_reason == "stop"
    ]
    sound = True
    for title, completed, total in ("Schemas", answers, count), ("Forced calls", calls, len(forms)):
        wrong = [(text, schema) for text, schema in completed if not is_valid(text, schema)]
        print(
            f"{title}: {len(completed)} of {total} completed, and {len(wrong)} of those are invalid", *wrong, flush=True
        )
        sound &= not wrong
    return sound


def rate(client: Client, constrained: int) -> float:
    generator, free = random.Random(0), SamplingParams(max_tokens=TOKENS, ignore_eos=True, temperature=1, seed=0)
    params = [replace(free, json_schema=ENDLESS) if number < constrained else free for number in range(STREAMS)]
    began = time.perf_counter()
    outputs = client.generate([random_prompt(generator, 8) for _ in params], params, progress=False)
    return sum(len(output.token_ids) for output in outputs) / (time.perf_counter() - began)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--schemas", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    arguments, options = parser.parse_known_args()
    with Server(*options) as server, Client(server.address) as client:
        sound = validate(client, arguments.schemas)
        rounds = [(rate(client, 0), rate(client, STREAMS // 2)) for _ in range(arguments.rounds)]
    free, half = zip(*rounds, strict=True)
    print("Tokens a second with none constrained:", *(f"{one:.1f}" for one in free))
    print("With half:", *(f"{one:.1f}" for one in half))
    print(f"Best against best: {(kept := max(half) / max(free)):.1%}, for a target of {TARGET:.0%}")
    return int(not sound or kept < TARGET)


if __name__ == "__main__":
    sys.exit(main())
