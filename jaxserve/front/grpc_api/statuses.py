"""Our errors as gRPC statuses."""

import logging
from collections.abc import Awaitable, Callable
from functools import wraps
from typing import Any

import grpc

from jaxserve.core.errors import Error, QueueFull
from jaxserve.rpc.convert import PUSHBACK

logger = logging.getLogger(__name__)

type Context = grpc.aio.ServicerContext[Any, Any]


def rpc[R](handler: Callable[[Any, Any, Context], Awaitable[R]]) -> Callable[[Any, Any, Context], Awaitable[R]]:
    """A handler that streams must `write`, and not yield: gRPC never closes a cancelled generator."""

    @wraps(handler)
    async def guarded(self: Any, request: Any, context: Context) -> R:
        try:
            if isinstance(request, Error):
                raise request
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


async def write(context: Context, message: Any) -> None:
    """`context.write`, but a client that leaves meanwhile counts as a cancel and not as our failure."""
    try:
        await context.write(message)
    except grpc.aio.InternalError:
        raise ConnectionError from None
