"""An engine with no JAX, for testing the front. A request's cache salt scripts what the device does for it.

For clients that send no salt, the variable `SCRIPTED_ANSWERS` names a JSON file of pairs, each a cue and an answer in
token ids. A prompt gets the answer of the first cue that it has.

Run as a program, this is the engine's process, or `jaxserve generate --input` on that engine.
"""

import json
import os
import sys
import time
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from jaxserve.core.defaults import make_shapes, with_defaults
from jaxserve.core.messages import Ready
from jaxserve.core.outputs import Logprob
from jaxserve.core.plan import Result
from jaxserve.engine.grammar_masks import GrammarMasks
from jaxserve.engine.loop import Engine

PIECE_BYTES = 2**20


def script(**actions):
    """`force`: the output's ids, or a file of them. `delay`: seconds a step, or a file that says how many.

    `crash`, `hang`, `nan`: at which output token. `only_with_prompt`: the length that they apply to.
    """
    return json.dumps(actions)


def usual_token(position):
    return 40 + position % 50


def state_after(ids):
    """A hidden state of the tiny models' width, which any change to the tokens changes."""
    return np.random.default_rng([len(ids), *ids]).normal(size=32).astype(np.float32)


@cache
def cued_answer(prompt):
    pairs = json.loads(Path(os.environ["SCRIPTED_ANSWERS"]).read_text())
    return next((answer for cue, answer in pairs if "".join(map(chr, cue)) in "".join(map(chr, prompt))), [])


class ScriptedDevice:
    compilations_after_warmup = 0

    def __init__(self, seed=None):
        self.cursors, self.seed = {}, seed

    def identity(self):
        return {"weights": str(self.seed)}

    def copy(self, plan):
        pass

    def read(self, place):
        return bytes(PIECE_BYTES)

    def write(self, place, data):
        return len(data) == PIECE_BYTES

    def change_adapters(self, change):
        pass

    def prepare_update(self, new):
        return lambda: None

    def forward(self, plan):
        self.cursors |= {bind.slot: bind.cursor for bind in plan.binds}
        for row in plan.rows:
            self.cursors[row.slot] += row.count

    def sample(self, plan, activations, masks=None):
        cursors = [self.cursors[row.slot] for row in plan.rows]
        each = [None] * len(cursors) if masks is None else masks
        return lambda: list(map(self.result, plan.rows, cursors, each))

    def result(self, row, cursor, mask=None):
        actions = json.loads(row.spec.salt) if row.spec.salt.startswith("{") else {}
        actions = actions if actions.get("only_with_prompt") in (None, len(row.spec.prompt)) else {}
        index, forced = cursor - len(row.spec.prompt), actions.get("force", [])
        forced = json.loads(Path(forced).read_text()) if isinstance(forced, str) else forced
        if not forced and "SCRIPTED_ANSWERS" in os.environ:
            forced = cued_answer(tuple(row.spec.prompt))
        if actions.get("crash") == index:
            raise RuntimeError("scripted crash")
        delay = actions.get("delay", 0)
        delay = float(Path(delay).read_text() or 0) if isinstance(delay, str) else delay
        time.sleep(3600 if actions.get("hang") == index else delay)
        tokens = [forced[index] if index < len(forced) else usual_token(index)] if row.samples else []
        if tokens and mask is not None and row.spec.sampling.has_rules:  # the lowest id, if the script's is ruled out
            allowed = np.unpackbits(mask.view(np.uint8), bitorder="little")
            tokens = tokens if allowed[tokens[0]] else [int(allowed.argmax())]
        alternatives = row.spec.sampling.logprobs
        top = [Logprob(id, -1.0 - id) for id in range(alternatives or 0)]
        logprobs = [Logprob(token, -0.5, top) for token in tokens if alternatives is not None]
        if pooling := row.spec.pooling:
            seen = [row.spec.prompt[: cursor - row.count + offset + 1] for offset in row.scored]
            states = np.array([state_after(ids)[: len(pooling.logits) or None] for ids in seen]) if seen else None
            return Result(cursor, tokens, [], [], actions.get("nan") != index, states=states)
        scores = [Logprob(row.spec.prompt[cursor - row.count + offset + 1], -2.0) for offset in row.scored]
        return Result(cursor, tokens, logprobs, scores, actions.get("nan") != index)


def build_engine(start, devices=None):
    options, pages = with_defaults(start.options, "cpu"), start.options.num_pages or 4096
    shapes = make_shapes(options, options.max_model_len or start.spec.context, pages, PIECE_BYTES)
    shapes = replace(shapes, draft_head=bool(start.draft and start.draft.spec.draft_head))
    ready, device = (
        Ready(replace(shapes, ridge_tokens=12), "cpu", "xla", 1, "float32", 10**6, 512, kernels={"attention": "xla"}),
        ScriptedDevice(options.seed),
    )
    return Engine(device, ready, options, weight_manager=device, grammars=GrammarMasks(start))


if __name__ == "__main__":
    if sys.argv[1] == "generate":
        from jaxserve.cli import main
        from jaxserve.server import supervisor

        supervisor.ENGINE = (__file__,)
        sys.exit(main())
    from jaxserve.engine.process import run_engine

    run_engine(int(sys.argv[1]), build_engine)
