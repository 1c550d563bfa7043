"""Reads the request bodies of the Responses API. A field is refused only if ignoring it could change the answer."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from jaxserve.core.params import ANY_OBJECT, SamplingParams
from jaxserve.server.http_api import conversation
from jaxserve.server.http_api.fields import UnreadFields, take
from jaxserve.server.http_api.openai import protocol
from jaxserve.server.http_api.responses.items import Item, ItemReference
from jaxserve.text.template_restrictions import Effort
from jaxserve.utils import limits
from jaxserve.utils.errors import InvalidArgument

UNREAD = UnreadFields(
    ignored={
        *protocol.IGNORED,
        *("client_metadata", "access_programs", "storage_routing"),  # for the provider's records
        *("stream_options", "background_options"),  # how the answer is delivered
        *("max_tool_calls", "image"),  # for hosted tools and images, which are refused themselves
    },
    neutral=protocol.NEUTRAL | {"background": (False,), "context_management": ([],)},
)


class FunctionTool(Struct, tag_field="type", tag="function"):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class NamedTool(Struct, tag_field="type", tag="function"):
    name: str


class AllowedTools(Struct, tag_field="type", tag="allowed_tools"):
    mode: Literal["auto", "required"]
    tools: list[NamedTool]


class Reasoning(Struct, omit_defaults=True):
    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None
    generate_summary: Literal["auto", "concise", "detailed"] | None = None  # the older name
    context: Literal["auto"] | None = None
    mode: Literal["standard"] | None = None


class TextFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: dict[str, Any] | None = None
    description: str | None = None
    strict: bool | None = None


class Text(Struct):
    format: TextFormat = field(default_factory=lambda: TextFormat("text"))
    verbosity: Literal["medium"] = "medium"


class Create(Struct):
    input: str | Annotated[list[Item | ItemReference], Meta(max_length=limits.HTTP_MESSAGES)] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    metadata: dict[str, str] = {}
    tools: Annotated[list[FunctionTool], Meta(max_length=limits.TOOLS)] = []
    tool_choice: Literal["auto", "none", "required"] | NamedTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = field(default_factory=Reasoning)
    text: Text = field(default_factory=Text)
    max_output_tokens: Annotated[int, Meta(ge=1, le=limits.INT32)] | None = None
    top_logprobs: Annotated[int, Meta(ge=0, le=limits.ALTERNATIVES)] = 0
    include: list[str] = []
    truncation: Literal["auto", "disabled"] = "disabled"
    chat_template_kwargs: dict[str, Any] = {}

    def chat_fields(self, messages: list[dict[str, Any]]) -> protocol.WithChat:
        choice: Any = self.tool_choice
        if isinstance(choice, NamedTool):
            choice = {"function": {"name": choice.name}}
        elif isinstance(choice, AllowedTools):
            allowed = [{"function": {"name": tool.name}} for tool in choice.tools]
            choice = {"type": "allowed_tools", "allowed_tools": {"mode": choice.mode, "tools": allowed}}
        return protocol.WithChat(
            messages=messages,
            tools=[conversation.function_tool(t.name, t.description, t.parameters, t.strict) for t in self.tools],
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort,
            chat_template_kwargs=self.chat_template_kwargs,
        )


class Page(Struct):
    after: str = ""
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


def read(given: dict[str, Any]) -> tuple[Create, SamplingParams]:
    """Uses up a body, from which the fields of `CallFields` have been taken."""
    for item in given["input"] if isinstance(given.get("input"), list) else ():
        if isinstance(item, dict) and item.get("type") is None:  # as `TYPE_IS_OPTIONAL` allows
            item["type"] = "item_reference" if "id" in item and "role" not in item else "message"
    body = take(given, Create)
    format = body.text.format
    if format.type == "json_schema" and (format.schema is None or format.name is None):
        raise InvalidArgument("text.format needs a name and a schema")
    if format.type != "json_schema" and format.schema is not None:
        raise InvalidArgument("text.format.schema needs the type json_schema")
    with_logprobs = body.top_logprobs or "message.output_text.logprobs" in body.include
    params = conversation.take_sampling(
        given,
        max_tokens=body.max_output_tokens,
        json_schema=ANY_OBJECT if format.type == "json_object" else format.schema,
        logprobs=body.top_logprobs if with_logprobs else None,
    )
    UNREAD.refuse(given)
    return body, params
