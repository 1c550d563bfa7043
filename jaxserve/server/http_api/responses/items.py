"""Defines the items of which a conversation consists in the Responses API, and how they become a chat's messages."""

from collections.abc import Iterable
from typing import Any, Literal

import msgspec
from msgspec import Struct

from jaxserve.server.http_api.conversation import History, unpack_thought
from jaxserve.server.response_store import StoredItem


class _Tagged(Struct, tag_field="type", omit_defaults=True):
    pass


class InputText(_Tagged, tag="input_text"):
    text: str


class OutputText(InputText, tag="output_text"):
    pass


class PlainText(InputText, tag="text"):
    pass


class Refusal(_Tagged, tag="refusal"):
    text: str = msgspec.field(name="refusal")


class ReasoningText(Struct):
    text: str


Content = str | list[InputText | OutputText | PlainText | Refusal]


class MessageItem(_Tagged, tag="message"):
    role: Literal["user", "assistant", "system", "developer"]
    content: Content
    id: str | None = None


class ReasoningItem(_Tagged, tag="reasoning"):
    id: str | None = None
    summary: list[ReasoningText] | None = None
    content: list[ReasoningText] | None = None
    encrypted_content: str | None = None

    def thought(self) -> str:
        """Returns the fullest form of the thought that the client has kept."""
        content = "\n".join(part.text for part in self.content or ())
        return content or unpack_thought(self.encrypted_content) or "\n".join(part.text for part in self.summary or ())


class FunctionCall(_Tagged, tag="function_call"):
    call_id: str
    name: str
    arguments: str
    id: str | None = None


class FunctionCallOutput(_Tagged, tag="function_call_output"):
    output: Content
    call_id: str | None = None
    id: str | None = None


class CustomToolCall(_Tagged, tag="custom_tool_call"):
    call_id: str
    name: str
    input: str
    id: str | None = None


class CustomToolCallOutput(FunctionCallOutput, tag="custom_tool_call_output"):
    pass


class ItemReference(_Tagged, tag="item_reference"):
    id: str


Item = MessageItem | ReasoningItem | FunctionCall | FunctionCallOutput | CustomToolCall | CustomToolCallOutput
TYPE_IS_OPTIONAL = MessageItem, ItemReference  # in a request
ITEM_DECODER: msgspec.json.Decoder[Item] = msgspec.json.Decoder(Item)


def to_stored(item: Item) -> StoredItem:
    return StoredItem(item.id or "", msgspec.json.encode(item))


def to_messages(instructions: str | None, items: Iterable[Item]) -> list[dict[str, Any]]:
    history = History()
    if instructions:
        history.add_texts("system", [instructions])
    for item in items:
        match item:
            case MessageItem():
                history.add_texts(item.role, _texts(item.content))
            case ReasoningItem():
                history.add_thought(item.thought())
            case FunctionCall():
                history.add_call(item.call_id, item.name, item.arguments)
            case CustomToolCall():
                history.add_call(item.call_id, item.name, {"input": item.input})
            case FunctionCallOutput():
                history.add_result(item.call_id or "", _texts(item.output))
    return history.messages()


def to_listed(stored: StoredItem) -> dict[str, Any]:
    """Returns an item with all the fields that a listing must have, of which a request may leave some out."""
    item = ITEM_DECODER.decode(stored.data)
    listed: dict[str, Any] = msgspec.to_builtins(item) | {"id": stored.id, "status": "completed"}
    match item:
        case MessageItem(role="assistant"):
            listed["content"] = _typed("output_text", _texts(item.content), annotations=[])
        case MessageItem():
            listed["content"] = _typed("input_text", _texts(item.content))
        case ReasoningItem():
            listed["summary"] = _typed("summary_text", [part.text for part in item.summary or ()])
            listed["content"] = _typed("reasoning_text", [part.text for part in item.content or ()])
        case FunctionCallOutput(output=list()):
            listed["output"] = _typed("input_text", _texts(item.output))
    return listed


def _texts(content: Content) -> list[str]:
    return [content] if isinstance(content, str) else [part.text for part in content]


def _typed(type: str, texts: list[str], **more: Any) -> list[dict[str, Any]]:
    return [{"type": type, "text": text, **more} for text in texts]
