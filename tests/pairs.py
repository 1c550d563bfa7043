"""Few cases, in which every value of each feature meets every value of each other. Run it to list them."""

import random
from collections import Counter
from itertools import combinations

# Each feature's first value is the one that a case has unless it needs another. That is the quickest to start or,
# where all cost the same, the one with the most to go wrong.
FEATURES = {
    "model": ["dense", "windowed", "experts", "hybrid", "gpt_oss", "gemma4", "latent", "glm4_moe", "kimi_linear"],
    "batching": ["continuous", "dynamic", "static"],
    "overlap": [True, False],
    "prefix_cache": [True, False],
    "preemption": ["swap", "recompute"],
    "speculation": ["off", "ngram", "draft", "mtp", "eagle3"],
    "grammar": [True, False],
    "quantization": ["none", "int8", "w8a8", "fp8", "int4"],
    "invariance": [False, True],
    "parallelism": ["none", "tensor", "context", "expert", "data", "hosts"],
    "role": ["both", "split"],
    "adapters": [False, True],
    "embeddings": [True, False],
    "tenants": [True, False],
    "small_buckets": [False, True],  # whether the engine has programs for one token and one row, as it does for users
}
WIDEST = "model", "parallelism"  # there is a case for each of their pairs, which is the fewest that can do
WITH_EXPERTS = "experts", "hybrid", "gpt_oss", "latent", "glm4_moe", "kimi_linear"
WITH_MTP = "hybrid", "latent", "glm4_moe"
# Refused at start, with these words. docs/scaling.md lists them.
REFUSED = {
    (("model", model), needy): message
    for needy, able, message in [
        (("parallelism", "expert"), WITH_EXPERTS, "needs experts"),
        (("speculation", "mtp"), WITH_MTP, "needs prediction layers"),
    ]
    for model in FEATURES["model"]
    if model not in able
}
PLAIN = {name: values[0] for name, values in FEATURES.items()}
MOST_CHANGES = 2000  # after which the search gives up


def pairs_of(case):
    """Whole batches preempt nobody, so their way of preempting meets nothing but the batching itself."""
    if case["batching"] == "continuous":
        return set(combinations(case.items(), 2))
    others = [item for item in case.items() if item[0] != "preemption"]
    return {*combinations(others, 2), (("batching", case["batching"]), ("preemption", case["preemption"]))}


def wanted_pairs():
    values = [(name, value) for name, own in FEATURES.items() for value in own]
    return [pair for pair in combinations(values, 2) if pair[0][0] != pair[1][0] and pair not in REFUSED]


def make_cases(seed=0):
    """Puts each missing pair into the case where it does the most good, and then takes back what no pair needs."""
    generator = random.Random(seed)
    wanted = wanted_pairs()
    cases = [PLAIN | dict(pair) for pair in wanted if tuple(dict(pair)) == WIDEST]
    held = list(map(pairs_of, cases))
    counts = Counter(pair for pairs in held for pair in pairs)

    def gain(index, values):
        """Returns how many more pairs the cases would have, with these values in one of them."""
        pairs = pairs_of(cases[index] | values)
        if not pairs.isdisjoint(REFUSED):
            return -len(wanted)
        return sum(not counts[pair] for pair in pairs - held[index]) - sum(
            counts[pair] == 1 for pair in held[index] - pairs
        )

    def change(index, values):
        counts.subtract(held[index])
        cases[index] |= values
        held[index] = pairs_of(cases[index])
        counts.update(held[index])

    for _ in range(MOST_CHANGES):
        if not (missing := [pair for pair in wanted if not counts[pair]]):
            break
        values = dict(generator.choice(missing))
        values |= {"batching": "continuous"} if "preemption" in values and "batching" not in values else {}
        fitting = [
            index
            for index, case in enumerate(cases)
            if all(values.get(name, case[name]) == case[name] for name in WIDEST)
        ]
        change(max(fitting, key=lambda index: gain(index, values) + 1.5 * generator.random()), values)

    for index, case in enumerate(cases):
        for name, value in PLAIN.items():
            if case[name] != value and all(counts[pair] > 1 for pair in held[index] - pairs_of(case | {name: value})):
                change(index, {name: value})
    return cases


def label(case):
    return "-".join(name if value is True else value for name, value in case.items() if value is not False)


if __name__ == "__main__":
    print(*map(label, make_cases()), sep="\n")
