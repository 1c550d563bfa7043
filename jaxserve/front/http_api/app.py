"""The HTTP routes."""

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from jaxserve.core.errors import Error
from jaxserve.front.gate import Gate


def make_app(gate: Gate) -> Starlette:
    async def health(request: Request) -> Response:
        try:
            return JSONResponse({"status": "SERVING", "model": gate.engine.model.name})
        except Error as error:
            return JSONResponse({"status": "NOT_SERVING", "reason": str(error)}, 503)

    async def live(request: Request) -> Response:
        return JSONResponse({"status": "LIVE"})

    async def metrics(request: Request) -> Response:
        return Response(generate_latest(gate.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return Starlette(routes=[Route("/health", health), Route("/live", live), Route("/metrics", metrics)])
