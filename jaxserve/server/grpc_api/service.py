"""Gives every gRPC service the caller's tenant, a memory account, and our errors as statuses."""

import logging
import ssl
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import wraps
from typing import Any

import grpc

from jaxserve.processing import sizes
from jaxserve.processing.memory_budget import current_account
from jaxserve.processing.stats import CallRecord, call_deadline
from jaxserve.rpc.convert import PUSHBACK
from jaxserve.server.security import bearer_key
from jaxserve.server.state import ServerState
from jaxserve.utils.errors import Error, QueueFull

logger = logging.getLogger(__name__)

LARGE_MESSAGE = 2**14  # bytes, which a client's window may have no room for

type Context = grpc.aio.ServicerContext[Any, Any]


class Service:
    """The base of every gRPC adapter."""

    def __init__(self, server_state: ServerState) -> None:
        self.server_state = server_state

    def tenant(self, context: Context) -> str:
        pem = b"".join(context.auth_context().get("x509_pem_cert", ())).decode()
        certificate = ssl.PEM_cert_to_DER_cert(pem) if pem else b""
        return self.server_state.keys.tenant(api_key(context.invocation_metadata()), certificate)


def api_key(metadata: Any) -> str:
    return bearer_key(dict(metadata or ()).get("authorization", ""))


def rpc[R](handler: Callable[[Any, Any, Context], Awaitable[R]]) -> Callable[[Any, Any, Context], Awaitable[R]]:
    """Gives a `Service`'s method an account in the memory budget, and turns its errors into statuses.

    A method that streams must `write`, and not yield: gRPC never closes a cancelled generator.
    """

    @wraps(handler)
    async def guarded(self: Service, request: Any, context: Context) -> R:
        try:
            if isinstance(request, Error):
                raise request
            if (seconds := context.time_remaining()) is not None:
                call_deadline.set(time.monotonic() + seconds)
            async with self.server_state.budget.account() as account:
                account.reserve(sizes.PROTO_GROWTH * request.ByteSize())
                return await handler(self, request, context)
        except ConnectionError:
            await context.abort(grpc.StatusCode.CANCELLED, "the call was cancelled")
        except Error as error:
            trailers = [(PUSHBACK, f"{error.retry_seconds * 1000:.0f}")] if isinstance(error, QueueFull) else []
            await context.abort(grpc.StatusCode[error.code], str(error), tuple(trailers))
        except Exception:  # gRPC would show the client its text, which could quote a prompt
            logger.exception("A call failed")
            await context.abort(grpc.StatusCode.INTERNAL, "the server failed; its log has the cause")

    return guarded


def add_version_trailer(context: Context, record: CallRecord) -> None:
    """Says which weights made the end of a reply, in a service whose messages are not ours to add a field to."""
    context.set_trailing_metadata([("weights-version", str(record.weights_version))])


async def write(context: Context, message: Any) -> None:
    """Writes a message. A client that leaves meanwhile counts as a cancel, and not as our failure."""
    try:
        if message.ByteSize() > LARGE_MESSAGE:
            # If a write that carries the headers is cancelled, gRPC can no longer send the call's status.
            with suppress(grpc.aio.UsageError):  # they have gone already
                await context.send_initial_metadata(())
        await current_account().wait_for_client(context.write(message))
    except grpc.aio.InternalError:
        raise ConnectionError from None
