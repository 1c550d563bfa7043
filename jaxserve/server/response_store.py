"""Keeps the responses of the Responses API for their tenants, within a bound in bytes and in time.

A tenant's items form a tree, in which each item hangs under the one before it in its conversation. So the turns of a
conversation share all of their earlier items, whether a client names the previous response or sends the history again.
"""

import asyncio
import uuid
from collections import OrderedDict
from collections.abc import Sequence
from contextvars import Context
from dataclasses import dataclass
from typing import NamedTuple

from jaxserve.utils.errors import Error, brief

# What CPython takes for each, besides its text, with its share of the tables.
ITEM_BYTES = 800
RESPONSE_BYTES = 1000


class StoredItem(NamedTuple):
    id: str  # if it is empty, the store makes one
    data: bytes


@dataclass(eq=False, slots=True)
class _Node:
    parent: "_Node | None"
    item: StoredItem
    users: int = 0  # the nodes under it, and the responses that end at it


class StoredResponse(NamedTuple):
    body: bytes
    last: _Node | None
    inputs: int  # how many of its items it was given; the rest are its output
    expiry: asyncio.TimerHandle

    def items(self) -> list[StoredItem]:
        """Returns the whole conversation, up to and including this response's output."""
        items = []
        node = self.last
        while node:
            items.append(node.item)
            node = node.parent
        return items[::-1]


def new_id(prefix: str) -> str:
    """Returns an id that nobody can guess, since all callers with one key are one tenant."""
    return f"{prefix}_{uuid.uuid4().hex}"


def _size(item: StoredItem) -> int:
    return ITEM_BYTES + len(item.data) + 4 * len(item.id)


class _TenantStore:
    def __init__(self) -> None:
        self.size = 0  # bytes
        self.responses: OrderedDict[str, StoredResponse] = OrderedDict()  # oldest first
        self.nodes_by_id: dict[str, dict[_Node, None]] = {}  # an item may stand in several conversations
        self._children: dict[tuple[_Node | None, bytes], _Node] = {}

    def add(self, id: str, body: bytes, items: Sequence[StoredItem], inputs: int, expiry: asyncio.TimerHandle) -> None:
        node = None
        for item in items:
            node = self._children.get((node, item.data)) or self._add_node(node, item)
        if node:
            node.users += 1
        self.responses[id] = StoredResponse(body, node, inputs, expiry)
        self.size += RESPONSE_BYTES + len(body)

    def remove(self, id: str) -> None:
        """Drops a response, and those of its items that no other response has in its conversation."""
        response = self.responses.pop(id)
        response.expiry.cancel()
        self.size -= RESPONSE_BYTES + len(response.body)
        node = response.last
        while node:
            node.users -= 1
            if node.users:
                break
            del self._children[node.parent, node.item.data]
            del self.nodes_by_id[node.item.id][node]
            if not self.nodes_by_id[node.item.id]:
                del self.nodes_by_id[node.item.id]
            self.size -= _size(node.item)
            node = node.parent

    def _add_node(self, parent: _Node | None, item: StoredItem) -> _Node:
        node = _Node(parent, item._replace(id=item.id or new_id("item")))
        if parent:
            parent.users += 1
        self._children[parent, item.data] = node
        self.nodes_by_id.setdefault(node.item.id, {})[node] = None
        self.size += _size(node.item)
        return node


class ResponseStore:
    def __init__(self, most_bytes: int, seconds: float) -> None:
        self.size = 0  # bytes
        self._most_bytes = most_bytes
        self._seconds = seconds
        self._tenants: dict[str, _TenantStore] = {}  # those that have a response

    def save(
        self, tenant: str, id: str, body: bytes, inputs: Sequence[StoredItem], outputs: Sequence[StoredItem]
    ) -> bool:
        """Returns whether the response is kept. To make room, the tenant that holds the most loses its oldest."""
        items = [*inputs, *outputs]
        if RESPONSE_BYTES + len(body) + sum(map(_size, items)) > self._most_bytes:
            return False
        own = self._tenants.setdefault(tenant, _TenantStore())
        # The timer gets an empty context, or it would keep the call's account, and through that its task.
        expiry = asyncio.get_running_loop().call_later(self._seconds, self.delete, tenant, id, context=Context())
        self.size -= own.size
        own.add(id, body, items, len(inputs), expiry)
        self.size += own.size
        while self.size > self._most_bytes:
            largest = max(self._tenants, key=lambda name: self._tenants[name].size)
            self.delete(largest, next(iter(self._tenants[largest].responses)))
        return id in own.responses

    def get(self, tenant: str, id: str) -> StoredResponse:
        if (own := self._tenants.get(tenant)) and id in own.responses:
            return own.responses[id]
        raise _not_found("response", id)

    def get_item(self, tenant: str, id: str) -> StoredItem:
        if (own := self._tenants.get(tenant)) and id in own.nodes_by_id:
            return next(iter(own.nodes_by_id[id])).item
        raise _not_found("item", id)

    def delete(self, tenant: str, id: str) -> None:
        self.get(tenant, id)
        own = self._tenants[tenant]
        self.size -= own.size
        own.remove(id)
        self.size += own.size
        if not own.responses:
            del self._tenants[tenant]


def _not_found(kind: str, id: str) -> Error:
    return Error(
        f"there is no stored {kind} {brief(id, 80)!r}; it was not stored here with this key, or was deleted, or has "
        "passed --response-store-seconds or --response-store-memory. Send the conversation in full",
        "NOT_FOUND",
    )
