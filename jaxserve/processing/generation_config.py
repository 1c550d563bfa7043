"""Turns a model's `generation_config.json` into the defaults of requests."""

from typing import Any

from jaxserve.core.params import SamplingParams
from jaxserve.utils.errors import InvalidArgument
from jaxserve.utils.files import read_json_object, user_path

GENERATION_CONFIG = "generation_config.json"
DEFAULTED = "temperature", "top_p", "top_k", "min_p", "repetition_penalty"
SUPPRESSING_BIAS = -100  # the lowest that a request may give
# Each of these changes transformers' tokens, unless it is empty or has this value.
UNSUPPORTED: dict[str, Any] = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty", "min_length"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "penalty_alpha", "dola_layers")),
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "begin_suppress_tokens", "sequence_bias")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "top_h", "watermarking_config", "token_healing")),
    **dict.fromkeys(("min_new_tokens", "stop_strings")),
}


def sampling_defaults(generation: dict[str, Any], choice: str, vocab_size: int) -> SamplingParams:
    """Returns the defaults that `choice`, the value of `--generation-config`, selects. `generation` is the model's."""
    if choice in ("vllm", "none"):
        return SamplingParams()
    if choice != "auto":
        path = user_path(choice)
        generation = read_json_object(path if path.is_file() else path / GENERATION_CONFIG)
    try:
        for name, neutral in UNSUPPORTED.items():
            if generation.get(name) and generation[name] != neutral:
                raise InvalidArgument(f"{name} is not supported")
        values: dict[str, Any] = {name: generation.get(name) for name in DEFAULTED}
        if generation.get("do_sample") is False:
            values["temperature"] = 0
        values["logit_bias"] = _suppressing(generation.get("suppress_tokens") or [], vocab_size)
        return SamplingParams(max_tokens=generation.get("max_new_tokens"), **values)
    except InvalidArgument as error:
        raise InvalidArgument(f"{GENERATION_CONFIG}: {error}; mend it, or use --generation-config vllm") from None


def _suppressing(ids: Any, vocab_size: int) -> dict[int, float] | None:
    """Returns a bias against these tokens. As in transformers, an id outside the vocabulary has no effect."""
    if not isinstance(ids, list) or not all(type(id) is int for id in ids):
        raise InvalidArgument("suppress_tokens must be a list of token ids")
    return {id: SUPPRESSING_BIAS for id in ids if 0 <= id < vocab_size} or None
