"""An engine that says its prompt over and over, and notes each request that reaches it.

The other engines' protocols have no cache salt, which is how `tests/scripted.py` takes its orders.
"""

import os
import sys

import msgspec

from jaxserve.core.outputs import Logprob
from jaxserve.core.plan import Result
from tests import scripted


class Parrot(scripted.ScriptedDevice):
    def result(self, row, cursor, mask=None):
        prompt, sampling = row.spec.prompt, row.spec.sampling
        if cursor == len(prompt):
            with open(os.environ["PARROT_NOTES"], "ab") as notes:
                notes.write(msgspec.json.encode(row.spec) + b"\n")
        tokens = [prompt[cursor % len(prompt)]] if row.samples else []
        logprobs = [scored(token, sampling.logprobs) for token in tokens if sampling.logprobs is not None]
        scores = [scored(prompt[cursor - row.count + offset + 1], sampling.prompt_logprobs) for offset in row.scored]
        return Result(cursor, tokens, logprobs, scores, True)


def scored(token, alternatives):
    return Logprob(token, -token / 4, [Logprob(id, -id / 4) for id in range(alternatives)])


if __name__ == "__main__":
    from jaxserve.engine.process import run_engine

    scripted.ScriptedDevice = Parrot
    run_engine(int(sys.argv[1]), scripted.build_engine)
