"""Estimates the bytes that things take in the front's memory, rounded up from what CPython gives them."""

from collections.abc import Iterable

from jaxserve.core.outputs import Logprob
from jaxserve.core.step_stats import Step
from jaxserve.processing.input_processor import ProcessedRequest

TOKEN = 40  # an id in a list
NAMED_TOKEN = 200  # with its text, and as written in a reply
WRITTEN_TOKEN = 7  # an id in JSON
SAMPLE = 3000  # the state of one sample, before it has any output
CHUNK = 700  # with a token's text
LOGPROB = 200  # a token or an alternative, as an object
WRITTEN_LOGPROB = 80  # in a reply, in the longest of the protocols' forms
RENDERED_LOGPROB = 400  # on its way from the one to the other
PROTO_LOGPROB = 40  # in a protobuf message that is being built
PROTO_GROWTH = 8  # of a protobuf message when it is parsed
STEP = 800  # without its slots
BIAS = 120  # an entry of `logit_bias`
POOLED_COPIES = 3  # of a vector: as it came, as it is finished, and in a protobuf message
JSON_VALUE = 48
JSON_CONTAINER = 400  # a list or an object, and its checked copy
TOKENIZED_CHARACTER = 200  # while the tokenizer works


def of_json(body: bytes | bytearray, commas: int, brackets: int) -> int:
    """Returns what a body takes once it is decoded. One character outside ASCII may widen a whole string."""
    width = 1 if body.isascii() and b"\\u" not in body else 4
    return width * len(body) + JSON_VALUE * commas + JSON_CONTAINER * brackets


def of_request(request: ProcessedRequest) -> int:
    """Returns what a request is sure to hold, with its prompt's logprobs. Its output is counted as it comes."""
    sampling = request.spec.sampling
    size = TOKEN * (len(request.spec.prompt) + len(request.spec.stop_ids)) + SAMPLE * request.samples
    size += len(sampling.grammar) + BIAS * len(sampling.logit_bias)
    size += len(sampling.allowed) + TOKEN * sum(len(word) + 2 for word in sampling.bad_words)
    return size + of_prompt_logprobs(request) + POOLED_COPIES * 4 * request.pooled_width


def of_prompt_logprobs(request: ProcessedRequest) -> int:
    alternatives = request.spec.sampling.prompt_logprobs
    return 0 if alternatives is None else len(request.spec.prompt) * (1 + alternatives) * (LOGPROB + WRITTEN_LOGPROB)


def count_logprobs(entries: Iterable[Logprob]) -> int:
    """Returns the number of these entries and of their alternatives."""
    return sum(1 + len(entry.top) for entry in entries)


def of_step(step: Step) -> int:
    return STEP + len(step.slots)


def of_token(request: ProcessedRequest) -> int:
    """Returns what each token of the request's output adds to a chunk."""
    return TOKEN + (0 if request.params.logprobs is None else LOGPROB * (1 + request.params.logprobs))
