"""Few cases, in which every value of each feature meets every value of each other. Run it to list them."""

import random
from itertools import combinations

FEATURES = {
    "model": ["dense", "windowed", "experts", "hybrid", "gpt_oss", "gemma4", "latent", "glm4_moe", "kimi_linear"],
    "batching": ["continuous", "dynamic", "static"],
    "overlap": [True, False],
    "prefix_cache": [True, False],
    "preemption": ["recompute", "swap"],
    "speculation": ["off", "ngram", "draft"],
    "grammar": [False, True],
    "quantization": ["none", "int8", "w8a8", "fp8", "int4"],
    "invariance": [False, True],
    "parallelism": ["none", "tensor", "context", "expert", "data", "hosts"],
    "role": ["both", "split"],
}
# Refused at start, with these words. docs/scaling.md lists them.
REFUSED = {
    (("model", "dense"), ("parallelism", "expert")): "needs experts",
    (("model", "windowed"), ("parallelism", "expert")): "needs experts",
    (("model", "gemma4"), ("parallelism", "expert")): "needs experts",
}


def pairs_of(case):
    return set(combinations(case.items(), 2))


def all_pairs():
    values = [(name, value) for name, own in FEATURES.items() for value in own]
    return {pair for pair in combinations(values, 2) if pair[0][0] != pair[1][0]}


def make_cases(seed=0):
    """Each next case is the best that a few random starts and changes of one feature at a time can find."""
    generator, left, cases = random.Random(seed), all_pairs() - REFUSED.keys(), []

    def worth(case):
        return -1 if (pairs := pairs_of(case)) & REFUSED.keys() else len(pairs & left)

    def climb():
        case = {name: generator.choice(values) for name, values in FEATURES.items()}
        for name in [*FEATURES] * 2:
            case = max((case | {name: value} for value in [case[name], *FEATURES[name]]), key=worth)
        return case

    while left:
        if worth(case := max((climb() for _ in range(8)), key=worth)) > 0:
            cases.append(case)
            left -= pairs_of(case)
    return cases


def label(case):
    return "-".join(name if value is True else value for name, value in case.items() if value is not False)


if __name__ == "__main__":
    print(*map(label, make_cases()), sep="\n")
