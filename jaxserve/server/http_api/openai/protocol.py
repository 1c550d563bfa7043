"""Reads request bodies in OpenAI's and vLLM's words. A field is refused only if ignoring it could change the answer."""

from dataclasses import fields, replace
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from jaxserve.core.chat import Chat
from jaxserve.core.params import ANY_OBJECT, Prompt, SamplingParams, one_of
from jaxserve.server.http_api.call import CallFields
from jaxserve.server.http_api.fields import UnreadFields, take
from jaxserve.text.template_restrictions import Effort
from jaxserve.text.tokenizer import Encoding
from jaxserve.utils import limits
from jaxserve.utils.errors import InvalidArgument

# What we cannot do, and the values that ask for none of it. Null is the same as absent, for any field.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "disable_additional_properties": (False,),
    "documents": ([],),
    "early_stopping": (False,),
    "function_call": ("none", "auto"),  # of a completion
    "functions": ([],),
    "length_penalty": (1,),
    "modalities": (["text"],),
    "mm_processor_kwargs": ({},),
    "num_beams": (1,),
    "return_prompt_text": (False,),
    "spaces_between_special_tokens": (True,),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),  # of a completion
    "tools": ([],),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "vllm_xargs": ({},),
}
# The answer is the same whatever these say.
IGNORED = {
    *("user", "metadata", "safety_identifier", "session_id", "store"),  # for the provider's records
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_control"),
    *("service_tier", "prediction", "stream_interval", "include_obfuscation"),  # how the answer is delivered
    *("guided_decoding_backend", "disable_fallback", "disable_any_whitespace"),
}
SAMPLING = {field.name for field in fields(SamplingParams)}


class Body(Struct, kw_only=True):
    model: str = ""


class UnloadAdapter(Struct, kw_only=True):
    lora_name: str


class LoadAdapter(UnloadAdapter, kw_only=True):
    lora_path: str
    load_inplace: bool = False  # whether it may replace an adapter of that name


class Detokenize(Body):
    tokens: list[int]


class WithText(Body):
    add_special_tokens: bool | None = None

    def encoding(self) -> Encoding:
        return Encoding(self.add_special_tokens)


class WithChat(WithText):
    messages: list[dict[str, Any]] = []
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    tools: list[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    functions: list[dict[str, Any]] = []  # OpenAI's older form of `tools`
    function_call: Literal["auto", "none"] | dict[str, Any] = "auto"
    reasoning_effort: Effort | None = None

    def encoding(self) -> Encoding:
        if self.add_generation_prompt and self.continue_final_message:
            raise InvalidArgument("add_generation_prompt and continue_final_message cannot both be true")
        new_turn = not self.continue_final_message and self.add_generation_prompt is not False
        return Encoding(self.add_special_tokens, new_turn, self.continue_final_message)

    def chat(self) -> Chat:
        if not 0 < len(self.messages) <= limits.HTTP_MESSAGES:
            raise InvalidArgument(f"messages must have 1 to {limits.HTTP_MESSAGES} entries, not {len(self.messages)}")
        tools = self.tools
        choice = self.tool_choice
        if self.functions or isinstance(self.function_call, dict):
            if tools:
                raise InvalidArgument("functions and function_call are the older form of tools; send one form")
            tools = [{"function": function} for function in self.functions]
            choice = self.function_call if isinstance(self.function_call, str) else {"function": self.function_call}
        effort = self.reasoning_effort
        thinking = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
        return Chat(
            self.messages,
            tools=tools,
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls and not self.functions,
            chat_template_kwargs=thinking | self.chat_template_kwargs,
        )


class Tokenize(WithChat):
    prompt: str | None = None
    return_token_strs: bool = False


class StreamOptions(Struct):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Generate(CallFields):
    """The fields that completions and chats both take, besides those of `SamplingParams`."""

    stream_options: dict[str, Any] = msgspec.field(default_factory=dict)
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "left"
    include_stop_str_in_output: bool = False
    include_reasoning: bool = True
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False


class Completion(WithText, kw_only=True):
    prompt: str | list[Any]
    echo: bool = False

    def prompts(self) -> list[Prompt]:
        batch = isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list)
        prompts: list[Any] = list(self.prompt) if batch else [self.prompt]
        for prompt in prompts[: limits.HTTP_CHOICES]:
            if not isinstance(prompt, str | list) or (prompt and isinstance(prompt[0], dict | bool)):
                raise InvalidArgument("prompt must be a string or a list of token ids, or a list of either")
        return prompts


class ChatCompletion(WithChat):
    logprobs: bool = False
    top_logprobs: int = 0
    max_completion_tokens: int | None = None
    echo: bool = False


class _ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] = {}


class _StructuredOutputs(Struct):
    json: str | dict[str, Any] | None = None
    regex: str | None = None
    grammar: str | None = None
    choice: list[str] | None = None
    json_object: bool = False


class Constraints(Struct):
    response_format: dict[str, Any] | None = None
    structured_outputs: dict[str, Any] = {}
    # vLLM's older spellings of `structured_outputs`:
    guided_json: str | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_grammar: str | None = None
    guided_choice: list[str] | None = None


def sampling_fields(name: str, *left_out: str) -> type[Struct]:
    """Returns what `take_sampling` takes as a structure, which only describes it."""
    described = [
        (field.name, Annotated[field.type, Meta(description=field.metadata["help"])], field.default)
        for field in fields(SamplingParams)
        if field.name not in left_out
    ]
    return msgspec.defstruct(name, described)


def refuse_rest(given: dict[str, Any], where: str = "") -> None:
    UnreadFields(IGNORED, NEUTRAL).refuse(given, where)


def parse[T: Struct](given: dict[str, Any], kind: type[T], where: str = "") -> T:
    body = take(given, kind, where)
    refuse_rest(given, where)
    return body


def take_sampling(given: dict[str, Any], **defaults: Any) -> SamplingParams:
    """Removes the sampling fields from `given`. It changes only spellings, and `SamplingParams` does the checking."""
    values = defaults | {name: value for name in SAMPLING if (value := given.pop(name, None)) is not None}
    for name, value in _constraints(take(given, Constraints)):
        if values.setdefault(name, value) is not value:
            raise InvalidArgument("the request constrains its output twice; keep one")
    if given.get("best_of") == values.get("n"):
        given.pop("best_of", None)
    if values.get("top_k") == -1:
        values["top_k"] = 0
    if isinstance(seed := values.get("seed"), int) and -(2**63) <= seed < 0:
        values["seed"] = None if seed == -1 else seed + 2**64
    if values.get("stop") in ("", [""]):
        del values["stop"]
    for name in "stop", "stop_token_ids", "bad_words", "allowed_token_ids":
        if isinstance(values.get(name), dict):
            raise InvalidArgument(f"{name} must be a list")
    if isinstance(bias := values.get("logit_bias"), dict) and len(bias) <= limits.LOGIT_BIAS_ENTRIES:
        try:
            values["logit_bias"] = {int(id): value for id, value in bias.items()}
        except ValueError:
            raise InvalidArgument("the keys of logit_bias must be token ids") from None
    if type(values.get("top_p")) in (int, float) and values["top_p"] == 0:  # which leaves the likeliest token alone
        values["top_p"] = 1
        return replace(SamplingParams(**values), temperature=0)
    return SamplingParams(**values)


def _constraints(fields: Constraints) -> list[tuple[str, Any]]:
    """Returns OpenAI's and vLLM's spellings of a constraint as fields of `SamplingParams`."""
    form = parse(fields.response_format or {"type": "text"}, _ResponseFormat, "response_format.")
    if form.type == "json_schema" and form.json_schema.get("schema") is None:
        if form.json_schema.keys() - {"schema", "description", "strict"} != {"name"}:
            raise InvalidArgument("response_format.json_schema needs a schema")
        form.type = "json_object"  # OpenAI takes a name alone
    other = parse(fields.structured_outputs, _StructuredOutputs, "structured_outputs.")
    spelt = [
        ("json_schema", form.json_schema["schema"] if form.type == "json_schema" else None),
        ("json_schema", ANY_OBJECT if form.type == "json_object" or other.json_object else None),
        ("json_schema", other.json),
        ("regex", other.regex),
        ("grammar", other.grammar),
        ("grammar", None if other.choice is None else one_of(other.choice)),
        ("json_schema", fields.guided_json),
        ("regex", fields.guided_regex),
        ("grammar", fields.guided_grammar),
        ("grammar", None if fields.guided_choice is None else one_of(fields.guided_choice)),
    ]
    return [(name, value) for name, value in spelt if value is not None]
