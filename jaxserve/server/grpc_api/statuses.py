"""What every gRPC handler needs: our errors as statuses, and the caller's tenant."""

import logging
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import wraps
from typing import Any

import grpc

from jaxserve.processing import sizes
from jaxserve.processing.memory_budget import current_account
from jaxserve.rpc.convert import PUSHBACK
from jaxserve.server.security import Keys
from jaxserve.utils.errors import Error, QueueFull

logger = logging.getLogger(__name__)

LARGE_MESSAGE = 2**14  # bytes, which a client's window may have no room for

type Context = grpc.aio.ServicerContext[Any, Any]


def rpc[R](handler: Callable[[Any, Any, Context], Awaitable[R]]) -> Callable[[Any, Any, Context], Awaitable[R]]:
    """A handler that streams must `write`, and not yield: gRPC never closes a cancelled generator.

    Its service must keep the gate as `_gate`.
    """

    @wraps(handler)
    async def guarded(self: Any, request: Any, context: Context) -> R:
        try:
            if isinstance(request, Error):
                raise request
            async with self._server_state.budget.account() as account:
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


def tenant_of(context: Context, keys: Keys) -> str:
    pem = b"".join(context.auth_context().get("x509_pem_cert", ())).decode()
    metadata: dict[str, Any] = dict(context.invocation_metadata() or ())
    return keys.tenant(metadata.get("authorization", ""), ssl.PEM_cert_to_DER_cert(pem) if pem else b"")


async def write(context: Context, message: Any) -> None:
    """`context.write`, but a client that leaves meanwhile counts as a cancel and not as our failure."""
    try:
        if message.ByteSize() > LARGE_MESSAGE:
            # If a write that carries the headers is cancelled, gRPC can no longer send the call's status.
            with suppress(grpc.aio.UsageError):  # they have gone already
                await context.send_initial_metadata(())
        await current_account().wait_for_client(context.write(message))
    except grpc.aio.InternalError:
        raise ConnectionError from None
