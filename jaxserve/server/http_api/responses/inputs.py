"""Makes one chat of a body's input and the stored items that it names, and cuts it to the context if asked."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from jaxserve.core.params import SamplingParams
from jaxserve.engine_client.client import EngineClient
from jaxserve.processing import sizes
from jaxserve.processing.memory_budget import current_account
from jaxserve.server.http_api.conversation import ChatRequest, work_on_history
from jaxserve.server.http_api.responses import items, protocol
from jaxserve.server.response_store import ResponseStore, StoredItem
from jaxserve.utils import limits
from jaxserve.utils.errors import ContextLengthExceeded, InvalidArgument

ANSWER_SHARES = 4  # truncation leaves a quarter of the context for the answer, or `max_output_tokens` if less


class Input(NamedTuple):
    body: protocol.Create
    stored: list[StoredItem]  # the whole conversation, before any truncation
    request: ChatRequest


async def read_input(engine: EngineClient, store: ResponseStore, tenant: str, given: dict[str, Any]) -> Input:
    """Uses up a body, from which the fields of `CallFields` have been taken."""
    body, params = await work_on_history(engine, given.get("input"), partial(protocol.read, given))
    inputs = _gather_inputs(store, tenant, body)
    decoded = (items.ITEM_DECODER.decode(item.data) for item in inputs)
    messages = await work_on_history(engine, inputs, partial(items.to_messages, body.instructions, decoded))
    if not messages:
        raise InvalidArgument("the input is empty; give input, instructions or previous_response_id")
    if body.truncation == "auto":
        messages = await _truncate(engine, tenant, body, params, messages)
    fields = body.chat_fields(messages)
    chat = await work_on_history(engine, messages, fields.chat)
    return Input(body, inputs, ChatRequest(chat, fields.encoding(), params))


def _gather_inputs(store: ResponseStore, tenant: str, body: protocol.Create) -> list[StoredItem]:
    """Returns the whole conversation. A short body can name a long one, so that has a body's limits too."""
    inputs = store.get(tenant, body.previous_response_id).items() if body.previous_response_id else []
    for item in [items.MessageItem("user", body.input)] if isinstance(body.input, str) else body.input:
        if isinstance(item, items.ItemReference):
            inputs.append(store.get_item(tenant, item.id))
        else:
            inputs.append(items.to_stored(item))
    if len(inputs) > limits.HTTP_MESSAGES or sum(len(item.data) for item in inputs) > limits.MESSAGE_BYTES:
        most = f"{limits.HTTP_MESSAGES} items or {limits.MESSAGE_BYTES} bytes"
        raise InvalidArgument(f"with the stored items that it names, the input has over {most}")
    reserve_decoded(inputs)
    return inputs


def reserve_decoded(stored: Sequence[StoredItem]) -> None:
    """Reserves room for these items, both as they are and decoded."""
    joined = b",".join(item.data for item in stored)
    current_account().reserve(len(joined) + sizes.of_json(joined, joined.count(b","), joined.count(b'{"')))


async def _truncate(
    engine: EngineClient, tenant: str, body: protocol.Create, params: SamplingParams, messages: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    """Drops the fewest old turns that leave room to answer. Instructions, the last question and the last turn stay."""
    context = engine.ready.shapes.context
    room = context - max(min(params.max_tokens or context, context // ANSWER_SHARES), 1)
    starts = [index for index, message in enumerate(messages) if message["role"] in ("user", "assistant")]
    if not starts:
        return messages
    questions = [index for index in starts if messages[index]["role"] == "user"]
    instructions = [index for index, message in enumerate(messages) if message["role"] in ("system", "developer")]
    always = {*range(starts[0]), *instructions, *questions[-1:]}

    def kept(dropped: int) -> list[dict[str, Any]]:
        return [message for index, message in enumerate(messages) if index >= starts[dropped] or index in always]

    async def fits(dropped: int) -> bool:
        try:
            chat = await work_on_history(engine, messages, body.chat_fields(kept(dropped)).chat)
            return len(await engine.tokenize(chat, tenant)) <= room
        except ContextLengthExceeded:
            return False

    low = 0
    high = len(starts) - 1
    middle = 0  # most inputs fit whole, so that is tried first
    while low < high:
        if await fits(middle):
            high = middle
        else:
            low = middle + 1
        middle = (low + high) // 2
    return kept(low)
