"""Times llama.cpp, in process and with continuous batching, on work read as JSON from standard input.

It needs llama-cpp-python, built on this machine. The arguments are a GGUF file, and `unified` for one KV cache that all
sequences share or `split` for one each.
"""

import json
import os
import sys
import time
from typing import Any

import llama_cpp as llama
import numpy as np

BATCH = 512  # tokens, as llama.cpp's server has by default


def generate(context: Any, vocab_size: int, work: list[tuple[list[int], int]]) -> None:
    """Greedy. Each step has every decode, and then as much of the prompts as fits."""
    batch = llama.llama_batch_init(BATCH, 0, 1)
    tokens, done = [list(prompt) for prompt, _ in work], [0] * len(work)
    while live := [row for row, (prompt, count) in enumerate(work) if len(tokens[row]) < len(prompt) + count]:
        size, sampled = 0, []
        for row in live:
            for position in range(done[row], min(len(tokens[row]), done[row] + BATCH - size)):
                batch.token[size], batch.pos[size], batch.n_seq_id[size] = tokens[row][position], position, 1
                batch.seq_id[size][0], batch.logits[size] = row, (last := position == len(tokens[row]) - 1)
                sampled += [(row, size)] if last else []
                size, done[row] = size + 1, position + 1
        batch.n_tokens = size
        if status := llama.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode gave {status}")
        for row, place in sampled:
            logits = np.ctypeslib.as_array(llama.llama_get_logits_ith(context, place), (vocab_size,))
            tokens[row].append(int(logits.argmax()))
    llama.llama_memory_clear(llama.llama_get_memory(context), False)


if __name__ == "__main__":
    work = json.load(sys.stdin)
    quiet = llama.llama_log_callback(lambda *_: None)
    llama.llama_log_set(quiet, None)
    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(sys.argv[1].encode(), llama.llama_model_default_params())
    settings = llama.llama_context_default_params()
    settings.n_seq_max, settings.n_ctx = len(work), len(work) * 512
    settings.n_threads = settings.n_threads_batch = len(os.sched_getaffinity(0))
    settings.kv_unified = sys.argv[2] == "unified"
    context = llama.llama_init_from_model(model, settings)
    vocab_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    generate(context, vocab_size, [(prompt[:16], 4) for prompt, _ in work])  # warm-up
    began = time.perf_counter()
    generate(context, vocab_size, work)
    print(sum(count for _, count in work) / (time.perf_counter() - began))
