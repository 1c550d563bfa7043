"""A model's perplexity under each quantization, against the same model with none. Exits 1 if a rise is above its limit.

Without --text, it reads the language reference that ships with Python, by the Python Software Foundation.
`int4` has no limit, since its loss depends far more on the size of the model.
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
CASES += [("int8", "int8"), ("w8a8", "int8"), ("fp8", "fp8"), ("int4", "auto")]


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
    parser.add_argument("--quantization", nargs="+", help="measure only these schemes")
    arguments = parser.parse_args()
    text = read_text(arguments.text) if arguments.text else "\n".join(topics[name] for name in sorted(topics))
    tokenizer = open_model(Options(model=arguments.model)).tokenizer
    assert tokenizer
    every = list(map(list, batched(tokenizer.encode(text, sys.maxsize) or [], LENGTH)))
    passages = every[:: max(len(every) // arguments.passages, 1)][: arguments.passages]

    print("| `--quantization` | `--kv-cache-dtype` | Perplexity | Rise | Limit |\n|---|---|---|---|---|")
    plain, missed = 0.0, False
    chosen = [case for case in CASES[1:] if not arguments.quantization or case[0] in arguments.quantization]
    for weights, kv in CASES[0], *chosen:
        found = perplexity(arguments.model, passages, quantization=weights, kv_cache_dtype=kv)
        plain, limit = plain or found, 0.02 if weights == "none" or kv == "auto" else 0.03
        limited = weights != "int4"
        shown = f"{limit:.0%}" if limited else ""
        print(f"| `{weights}` | `{kv}` | {found:.3f} | {found / plain - 1:.2%} | {shown} |", flush=True)
        missed |= limited and found / plain - 1 > limit
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
