"""A `Chat` to and from its message."""

import json
from typing import Any

from jaxserve.core.chat import Chat, Message
from jaxserve.utils import limits
from jaxserve.utils.errors import ContextLengthExceeded
from jaxserve.v1 import inference_pb2 as pb


def chat_to_proto(chat: Chat) -> pb.Chat:
    return pb.Chat(
        messages=map(_message_to_proto, chat.messages),
        tools=[_tool_to_proto(tool["function"]) for tool in chat.tools],
        tool_choice=None if chat.tool_name else str(chat.tool_choice),
        tool_name=chat.tool_name or None,
        parallel_tool_calls=chat.parallel_tool_calls,
        chat_template_kwargs=_text(chat.chat_template_kwargs),
    )


def _tool_to_proto(tool: Message) -> pb.Tool:
    parameters, strict = _text(tool.get("parameters")), bool(tool.get("strict"))
    return pb.Tool(name=tool["name"], description=tool.get("description"), parameters=parameters, strict=strict)


def _text(value: object) -> str:
    return json.dumps(value, ensure_ascii=False) if value else ""


def _message_to_proto(message: Message) -> pb.ChatMessage:
    calls = [
        pb.ToolCall(id=call["id"], name=call["function"]["name"], arguments=call["function"]["arguments"])
        for call in message.get("tool_calls", ())
    ]
    texts = {key: message.get(key) for key in ("role", "content", "name", "tool_call_id")}
    return pb.ChatMessage(**texts, tool_calls=calls, reasoning=message.get("reasoning_content"))


def chat_from_proto(chat: pb.Chat, most: int) -> Chat:
    """Whatever is too long for a context of `most` tokens is refused before it is read."""
    if len(chat.messages) > most or sum(len(message.tool_calls) for message in chat.messages) > most:
        raise ContextLengthExceeded.of(most, "the prompt is longer")
    tools = [
        {"function": {field.name: value for field, value in tool.ListFields()}}
        for tool in chat.tools[: limits.TOOLS + 1]
    ]
    return Chat(
        list(map(_message_from_proto, chat.messages)),
        tools=tools,
        tool_choice={"function": {"name": chat.tool_name}} if chat.tool_name else chat.tool_choice or "auto",
        parallel_tool_calls=chat.parallel_tool_calls or not chat.HasField("parallel_tool_calls"),
        chat_template_kwargs=chat.chat_template_kwargs or {},  # type: ignore[arg-type]
    )


def _message_from_proto(message: pb.ChatMessage) -> dict[str, Any]:
    calls = [{"id": one.id, "function": {"name": one.name, "arguments": one.arguments}} for one in message.tool_calls]
    texts = {key: getattr(message, key) for key in ("role", "content", "name", "tool_call_id", "reasoning")}
    return texts | {"tool_calls": calls}
