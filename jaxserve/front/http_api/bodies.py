"""Request bodies in OpenAI's and vLLM's words. Every field is honoured or refused, unless its value is neutral."""

from dataclasses import fields
from typing import Any, Literal

import msgspec
from msgspec import Struct

from jaxserve.core import limits
from jaxserve.core.chat import Chat
from jaxserve.core.errors import InvalidArgument, brief
from jaxserve.core.params import ANY_OBJECT, Prompt, SamplingParams, one_of
from jaxserve.front.tokenizer import Encoding

# What we cannot do, and the values that ask for none of it. Null is the same as absent, for any field.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "annotations": ([],),
    "bad_words": ([],),
    "best_of": (1,),
    "documents": ([],),
    "early_stopping": (False,),
    "echo": (False,),  # of a chat
    "function_call": ("none", "auto"),
    "functions": ([],),
    "include_obfuscation": (False,),
    "length_penalty": (1,),
    "modalities": (["text"],),
    "mm_processor_kwargs": ({},),
    "num_beams": (1,),
    "service_tier": ("auto", "default"),
    "spaces_between_special_tokens": (True,),
    "store": (False,),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),  # of a completion
    "tools": ([],),
    "type": ("text",),  # of a message, from older lm-evaluation-harness
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "vllm_xargs": ({},),
}
LABELS = {"user", "metadata", "safety_identifier", "prompt_cache_key"}  # these ask nothing of the answer
LABELS |= {"parsed"}  # which OpenAI's SDK adds to a message
SAMPLING = {field.name for field in fields(SamplingParams)}


class Body(Struct, kw_only=True):
    model: str = ""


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

    def encoding(self) -> Encoding:
        if self.add_generation_prompt and self.continue_final_message:
            raise InvalidArgument("add_generation_prompt and continue_final_message cannot both be true")
        new_turn = not self.continue_final_message and self.add_generation_prompt is not False
        return Encoding(self.add_special_tokens, new_turn, self.continue_final_message)

    def chat(self) -> Prompt:
        if not 0 < len(self.messages) <= limits.HTTP_MESSAGES:
            raise InvalidArgument(f"messages must have 1 to {limits.HTTP_MESSAGES} entries, not {len(self.messages)}")
        return Chat(
            [_message(given, f"messages[{index}].") for index, given in enumerate(self.messages)],
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            chat_template_kwargs=self.chat_template_kwargs,
        )


class Tokenize(WithChat):
    prompt: str | None = None
    return_token_strs: bool = False


class StreamOptions(Struct):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Generate(Body):
    """What both routes take besides the fields of `SamplingParams`."""

    stream: bool = False
    stream_options: dict[str, Any] = {}
    request_id: str = ""
    priority: int = 0
    cache_salt: str = ""
    truncate_prompt_tokens: int | None = None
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


class _Message(Struct):
    role: str
    content: str | list[str | dict[str, Any]] = ""
    name: str = ""
    tool_calls: list[dict[str, Any]] = []
    tool_call_id: str = ""
    reasoning: str = ""
    reasoning_content: str = ""


class _ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] = {}


class _StructuredOutputs(Struct):
    json: str | dict[str, Any] | None = None
    regex: str | None = None
    grammar: str | None = None
    choice: list[str] | None = None
    json_object: bool = False


class _Constraints(Struct):
    response_format: dict[str, Any] | None = None
    structured_outputs: dict[str, Any] = {}


def take[T: Struct](given: dict[str, Any], kind: type[T], where: str = "") -> T:
    """Removes the fields of `kind` from `given`."""
    own = {name: value for name in kind.__struct_fields__ if (value := given.pop(name, None)) is not None}
    try:
        return msgspec.convert(own, kind)
    except msgspec.ValidationError as error:
        reason, _, path = str(error).replace("`", "").partition(" - at $.")
        raise InvalidArgument(f"{where}{path}".rstrip(".") + f": {reason}" if where or path else reason) from None


def refuse_rest(given: dict[str, Any], where: str = "") -> None:
    for name, value in given.items():
        if not (value is None or name in LABELS or value in NEUTRAL.get(name, ())):
            remedy = f", or set it to {msgspec.json.encode(NEUTRAL[name][0]).decode()}" if name in NEUTRAL else ""
            raise InvalidArgument(f"the field {where}{brief(name, 60)} is not supported; leave it out{remedy}")


def parse[T: Struct](given: dict[str, Any], kind: type[T], where: str = "") -> T:
    body = take(given, kind, where)
    refuse_rest(given, where)
    return body


def take_sampling(given: dict[str, Any], **defaults: Any) -> SamplingParams:
    """Only spellings are changed here. `SamplingParams` does the checking."""
    values = defaults | {name: value for name in SAMPLING if (value := given.pop(name, None)) is not None}
    for name, value in _constraints(take(given, _Constraints)):
        if values.setdefault(name, value) is not value:
            raise InvalidArgument("the request constrains its output twice; keep one")
    if given.get("best_of") == values.get("n"):
        given.pop("best_of", None)
    if values.get("top_k") == -1:
        values["top_k"] = 0
    if isinstance(seed := values.get("seed"), int) and -(2**63) <= seed < 0:
        values["seed"] = None if seed == -1 else seed + 2**64
    if values.get("stop") == "":
        del values["stop"]
    for name in "stop", "stop_token_ids":
        if isinstance(values.get(name), dict):
            raise InvalidArgument(f"{name} must be a list")
    if isinstance(bias := values.get("logit_bias"), dict) and len(bias) <= limits.LOGIT_BIAS_ENTRIES:
        try:
            values["logit_bias"] = {int(id): value for id, value in bias.items()}
        except ValueError:
            raise InvalidArgument("the keys of logit_bias must be token ids") from None
    return SamplingParams(**values)


def _constraints(fields: _Constraints) -> list[tuple[str, Any]]:
    """OpenAI's and vLLM's spellings, as fields of `SamplingParams`."""
    form = parse(fields.response_format or {"type": "text"}, _ResponseFormat, "response_format.")
    if form.type == "json_schema" and form.json_schema.get("schema") is None:
        raise InvalidArgument("response_format.json_schema needs a schema")
    other = parse(fields.structured_outputs, _StructuredOutputs, "structured_outputs.")
    spelt = [
        ("json_schema", form.json_schema["schema"] if form.type == "json_schema" else None),
        ("json_schema", ANY_OBJECT if form.type == "json_object" or other.json_object else None),
        ("json_schema", other.json),
        ("regex", other.regex),
        ("grammar", other.grammar),
        ("grammar", None if other.choice is None else one_of(other.choice)),
    ]
    return [(name, value) for name, value in spelt if value is not None]


def _message(given: dict[str, Any], where: str) -> dict[str, Any]:
    message = parse(given, _Message, where)
    content = message.content
    if isinstance(content, list):
        parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
        if not all(part.get("type") == "text" and isinstance(part.get("text"), str) for part in parts):
            raise InvalidArgument(f'{where}content may only have parts of the form {{"type": "text", "text": "..."}}')
        content = "\n".join(part["text"] for part in parts)
    role = "system" if message.role == "developer" else message.role  # OpenAI's newer word, which templates lack
    return msgspec.structs.asdict(message) | {"role": role, "content": content}
