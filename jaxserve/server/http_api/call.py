"""Takes an HTTP call to the engine. Every route that generates goes this one way, whatever its protocol."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from jaxserve.core.outputs import Chunk, FinishReason
from jaxserve.core.params import Prompt, SamplingParams
from jaxserve.engine_client.client import EngineClient, ReserveReply
from jaxserve.engine_client.stream import OutputStream
from jaxserve.processing.served_model import ServedModel
from jaxserve.processing.stats import CallRecord
from jaxserve.server.http_api.connection import HttpConnection
from jaxserve.server.http_api.fields import take
from jaxserve.server.state import ServerState
from jaxserve.text.tokenizer import Encoding
from jaxserve.utils.errors import Error, brief


class CommonFields(Struct, kw_only=True):
    """The fields that every route which uses the engine takes."""

    model: str = ""
    request_id: str = ""
    priority: int = 0
    cache_salt: str = ""


class CallFields(CommonFields, kw_only=True):
    """The fields that every generating route takes."""

    stream: bool = False


@dataclass(frozen=True)
class Call[T: CommonFields]:
    engine: EngineClient
    record: CallRecord
    fields: T
    given: dict[str, Any]  # the rest of the body, from which the route takes its own fields
    used_alias: bool  # whether the body asked for the model by the route's other name for it

    def generate(
        self,
        prompts: Sequence[Prompt],
        params: SamplingParams,
        encoding: Encoding,
        reserve_reply: ReserveReply,
        *,
        clip_max_tokens: bool = False,
    ) -> AbstractAsyncContextManager[OutputStream]:
        return self.engine.generate(
            prompts,
            params,
            self.record,
            priority=self.fields.priority,
            cache_salt=self.fields.cache_salt,
            adapter=self.fields.model,
            encoding=encoding,
            reserve_reply=reserve_reply,
            clip_max_tokens=clip_max_tokens,
        )

    def provenance(self) -> dict[str, Any]:
        """Returns the fields by which a reply of any protocol says what made it, as of the latest output."""
        return {"model": self.fields.model or self.engine.model.name, "weights_version": self.record.weights_version}


@asynccontextmanager
async def open_call[T: CommonFields](
    server_state: ServerState, connection: HttpConnection, kind: type[T], alias: str = ""
) -> AsyncIterator[Call[T]]:
    """Reads the body and checks the model. The metrics, the log and a drain see the call until the block ends.

    `alias` is another name for the served model, unless the model or an adapter really has that name.
    """
    tenant = connection.tenant(server_state.keys)
    with server_state.tracker.track(connection.protocol, tenant, connection.request_id) as record:
        connection.request_id = record.request_id
        given = await connection.read()
        fields = take(given, kind)
        connection.request_id = record.request_id = fields.request_id or record.request_id
        engine = server_state.engine
        used_alias = fields.model == alias and not _is_served(alias, engine.model)
        if used_alias:
            fields.model = ""
        check_model(fields.model, engine.model)
        yield Call(engine, record, fields, given, used_alias)


def _is_served(name: str, model: ServedModel) -> bool:
    return name in ("", model.name) or name in model.adapters.names


def check_model(asked: str, model: ServedModel) -> None:
    if _is_served(asked, model):
        return
    message = f"this server has the model {model.name!r}, not {brief(asked, 80)!r}"
    others = " or for an adapter that /v1/models lists" if model.adapters.names else ""
    raise Error(f"{message}; ask for that one{others}, or start it with --served-model-name", "NOT_FOUND")


def token_versions(versions: list[int], stated: int) -> dict[str, list[int]]:
    """Returns the field that gives each token's version, unless all have the one that the reply states."""
    return {} if versions.count(stated) == len(versions) else {"token_versions": versions}


def check_not_aborted(chunk: Chunk) -> None:
    """Raises at gRPC's `Abort`, for which no HTTP protocol has a finish reason."""
    if chunk.finish_reason == FinishReason.ABORT:
        raise Error("the request was aborted", "CANCELLED")
