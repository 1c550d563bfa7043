"""A model's perplexity under each quantization, against the same model with none. Exits 1 if a rise is above its limit.

Without --text, it reads the language reference that ships with Python, by the Python Software Foundation.
"""

import argparse
import math
import statistics
import sys
from itertools import batched
from pydoc_data.topics import topics
from typing import Any

from jaxserve import LLM, SamplingParams
from jaxserve.config.options import DEFAULT_MODEL, Options
from jaxserve.processing.served_model import open_model
from jaxserve.utils.files import read_text

LENGTH = 1024  # tokens in a passage
CASES = [(weights, "auto") for weights in ("none", "int8", "w8a8", "fp8")] + [("none", "int8"), ("none", "fp8")]
CASES += [("int8", "int8"), ("w8a8", "int8"), ("fp8", "fp8")]


def perplexity(model: str, passages: list[list[int]], **options: Any) -> float:
    with LLM(model, max_num_seqs=1, num_pages=256, **options) as llm:
        outputs = llm.generate(passages, SamplingParams(max_tokens=1, prompt_logprobs=0))
    scores = (entry.logprob for output in outputs for entry in output.prompt_logprobs if entry.logprob is not None)
    return math.exp(-statistics.fmean(scores))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--text")
    parser.add_argument("--passages", type=int, default=8, help="spread evenly over the text")
    arguments = parser.parse_args()
    text = read_text(arguments.text) if arguments.text else "\n".join(topics[name] for name in sorted(topics))
    tokenizer = open_model(Options(model=arguments.model)).tokenizer
    assert tokenizer
    every = list(map(list, batched(tokenizer.encode(text, sys.maxsize) or [], LENGTH)))
    passages = every[:: max(len(every) // arguments.passages, 1)][: arguments.passages]

    print("| `--quantization` | `--kv-cache-dtype` | Perplexity | Rise | Limit |\n|---|---|---|---|---|")
    plain, missed = 0.0, False
    for weights, kv in CASES:
        found = perplexity(arguments.model, passages, quantization=weights, kv_cache_dtype=kv)
        plain, limit = plain or found, 0.02 if weights == "none" or kv == "auto" else 0.03
        print(f"| `{weights}` | `{kv}` | {found:.3f} | {found / plain - 1:.1%} | {limit:.0%} |", flush=True)
        missed |= found / plain - 1 > limit
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
