"""Reads the request bodies of the Messages API. A field is refused only if ignoring it could change the answer."""

from collections.abc import Sequence
from itertools import groupby
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from jaxserve.server.http_api import conversation
from jaxserve.server.http_api.anthropic.connection import ThreadUnsupported
from jaxserve.server.http_api.conversation import ChatRequest, History
from jaxserve.server.http_api.fields import UnreadFields, take
from jaxserve.server.http_api.openai import protocol
from jaxserve.text.template_restrictions import Effort
from jaxserve.utils import limits
from jaxserve.utils.checks import check_json
from jaxserve.utils.errors import InvalidArgument

UNREAD = UnreadFields(
    ignored={
        *("metadata", "user_profile_id", "workspace_id", "billing_policy", "diagnostics"),  # for the provider's records
        *("cache_control", "service_tier", "speed", "inference_geo", "server_timeout_minutes"),  # how it is delivered
        *("fallbacks", "fallback_credit_token"),  # for when a model declines, which none does here
        *("betas", "anthropic_beta", "anthropic_version"),  # what these switch on has fields of its own
    },
    neutral={
        "mcp_servers": ([],),
        "context_management": ({}, {"edits": []}, {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}),
    },
)
TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
FAILED = "Error: "  # opens the result of a tool that failed, since no chat template has a place for that


class _Block(Struct, tag_field="type"):
    pass


class TextBlock(_Block, tag="text"):
    text: str


class Citations(Struct):
    enabled: bool | None = None


class TextSource(_Block, tag="text"):
    data: str


class ContentSource(_Block, tag="content"):
    content: str | list[TextBlock]


class DocumentBlock(_Block, tag="document"):
    source: TextSource | ContentSource
    title: str | None = None
    context: str | None = None
    citations: Citations | None = None


class SearchResultBlock(_Block, tag="search_result"):
    source: str
    title: str
    content: list[TextBlock]
    citations: Citations | None = None


class ThinkingBlock(_Block, tag="thinking"):
    thinking: str
    signature: str | None = None


class RedactedThinkingBlock(_Block, tag="redacted_thinking"):
    """A thought that only Anthropic can read."""


class ToolUseBlock(_Block, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


Readable = TextBlock | DocumentBlock | SearchResultBlock


class ToolResultBlock(_Block, tag="tool_result"):
    tool_use_id: str
    content: str | list[Readable] | None = None
    is_error: bool | None = None


class Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Readable | ThinkingBlock | RedactedThinkingBlock | ToolUseBlock | ToolResultBlock]


class Tool(Struct, kw_only=True):
    type: Literal["custom"] | None = None
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    input_examples: list[dict[str, Any]] | None = None
    strict: bool | None = None

    def as_function(self) -> dict[str, Any]:
        description = self.description
        if self.input_examples:
            examples = check_json("input_examples", self.input_examples, limits.GRAMMAR_BYTES)
            description = f"{description or ''}\nExamples of input: {examples}".lstrip()
        return conversation.function_tool(self.name, description, self.input_schema, self.strict)


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] | None = None
    budget_tokens: Annotated[int, Meta(ge=0, le=limits.INT32)] | None = None
    display: Literal["summarized", "omitted"] = "summarized"


class OutputFormat(Struct):
    type: Literal["json_schema"] | None = None
    schema: dict[str, Any] | None = None


class OutputConfig(Struct):
    effort: Effort | None = None
    format: OutputFormat = field(default_factory=OutputFormat)


class Create(Struct):
    messages: Annotated[list[Message], Meta(min_length=1, max_length=limits.HTTP_MESSAGES)]
    system: str | list[TextBlock] = ""
    max_tokens: Annotated[int, Meta(ge=0, le=limits.INT32)] | None = None
    stop_sequences: list[str] = []
    tools: Annotated[list[Tool], Meta(max_length=limits.TOOLS)] = []
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    thinking: Thinking = field(default_factory=Thinking)
    output_config: OutputConfig = field(default_factory=OutputConfig)
    output_format: OutputFormat = field(default_factory=OutputFormat)  # the older place of `output_config.format`
    chat_template_kwargs: dict[str, Any] = {}


def read(given: dict[str, Any]) -> tuple[Create, ChatRequest]:
    """Uses up a body, from which the fields of `CallFields` have been taken."""
    if given.pop("thread", None) not in (None, {"type": "create"}):  # a thread's first request has all of its history
        raise ThreadUnsupported("this server keeps no threads; leave out thread, and send the whole conversation")
    body = take(given, Create)
    format = body.output_config.format if body.output_config.format != OutputFormat() else body.output_format
    if format.type and format.schema is None:
        raise InvalidArgument("output_config.format needs a schema")
    params = conversation.take_sampling(
        given,
        max_tokens=1 if body.max_tokens == 0 else body.max_tokens,  # the engine makes one token, which is dropped
        stop=body.stop_sequences or None,
        json_schema=format.schema,
        thinking_token_budget=body.thinking.budget_tokens,
    )
    UNREAD.refuse(given)
    fields = _chat_fields(body)
    return body, ChatRequest(fields.chat(), fields.encoding(), params)


def _chat_fields(body: Create) -> protocol.WithChat:
    history = History()
    if body.system:
        history.add_texts("system", _texts(body.system))
    for index, message in enumerate(body.messages):
        _add_message(history, message, f"messages[{index}]")
    messages = history.messages()
    # The model goes on with a last message of its own.
    last = messages[-1] if messages else {}
    is_prefill = last.get("role") == "assistant" and not last["tool_calls"]
    if is_prefill and not (last["content"] or last["reasoning"]):
        messages.pop()
    choice = body.tool_choice
    thinking = body.thinking.type
    return protocol.WithChat(
        messages=messages,
        continue_final_message=is_prefill and bool(last["content"]),
        tools=[tool.as_function() for tool in body.tools],
        tool_choice=TOOL_CHOICES.get(choice.type) or {"function": {"name": choice.name}},
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        reasoning_effort="none" if thinking == "disabled" else body.output_config.effort,
        chat_template_kwargs=({"enable_thinking": thinking != "disabled"} if thinking else {})
        | body.chat_template_kwargs,
    )


def _add_message(history: History, message: Message, where: str) -> None:
    blocks: list[Any] = [TextBlock(message.content)] if isinstance(message.content, str) else message.content
    for is_readable, run in groupby(blocks, lambda block: isinstance(block, Readable)):
        if is_readable:
            history.add_texts(message.role, _texts(list(run)))
            continue
        for block in run:
            match block, message.role:
                case ToolResultBlock(), "user":
                    text = "\n".join(_texts(block.content or ""))
                    history.add_result(block.tool_use_id, [FAILED + text if block.is_error else text])
                case ToolUseBlock(), "assistant":
                    history.add_call(block.id, block.name, block.input)
                case ThinkingBlock(), "assistant":
                    history.add_thought(block.thinking or conversation.unpack_thought(block.signature))
                case RedactedThinkingBlock(), "assistant":
                    pass
                case _:
                    kind = block.__struct_config__.tag
                    raise InvalidArgument(f"{where} has the role {message.role}, which cannot have a {kind} block")


def _texts(content: str | Sequence[Readable]) -> list[str]:
    if isinstance(content, str):
        return [content]
    texts: list[str] = []
    for block in content:
        if isinstance(block, TextBlock):
            texts.append(block.text)
        elif block.citations and block.citations.enabled:
            raise InvalidArgument("citations are not supported; leave them out of the documents and search results")
        elif isinstance(block, SearchResultBlock):
            texts += [block.title, block.source, *_texts(block.content)]
        else:
            source = block.source.data if isinstance(block.source, TextSource) else block.source.content
            texts += filter(None, [block.title, block.context, *_texts(source)])
    return texts
