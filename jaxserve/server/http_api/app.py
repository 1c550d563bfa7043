"""Builds the HTTP application: the routes of each protocol, the probes, the metrics and the status page."""

from functools import cache
from importlib.resources import files
from ipaddress import ip_address

import msgspec
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Mount, Route, compile_path
from starlette.types import ASGIApp, Receive, Scope, Send

from jaxserve.server.http_api.anthropic.connection import AnthropicConnection
from jaxserve.server.http_api.browsers import BrowserPolicy
from jaxserve.server.http_api.connection import JSON, Endpoint, HttpConnection
from jaxserve.server.http_api.openai.connection import OpenAIConnection
from jaxserve.server.http_api.openapi import describe
from jaxserve.server.http_api.routes import API, ROUTES
from jaxserve.server.state import ServerState
from jaxserve.utils.errors import Error, brief
from jaxserve.utils.version import VERSION

_PATTERNS = [(compile_path(route.path)[0], route, kind) for kind, routes in ROUTES.items() for route in routes]
PAGE_POLICY = (
    "default-src 'none'; connect-src 'self'; img-src data:; script-src 'unsafe-inline'; style-src 'unsafe-inline'"
)


def make_app(server_state: ServerState, browsers: BrowserPolicy) -> ASGIApp:
    page = files(__package__).joinpath("status.html").read_bytes()

    async def status(request: Request) -> Response:
        return HTMLResponse(page, headers={"content-security-policy": PAGE_POLICY})

    async def health(request: Request) -> Response:
        try:
            return JSONResponse({"status": "SERVING", "model": server_state.healthy_engine.model.name})
        except Error as error:
            return JSONResponse({"status": "NOT_SERVING", "reason": str(error)}, 503)

    async def live(request: Request) -> Response:
        return JSONResponse({"status": "LIVE"})

    async def metrics(request: Request) -> Response:
        return Response(generate_latest(server_state.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def version(request: Request) -> Response:
        return JSONResponse({"version": VERSION})

    async def description(request: Request) -> Response:
        return Response(encoded_description(), media_type=JSON)

    @cache
    def encoded_description() -> bytes:
        return msgspec.json.encode(describe([(path, summary, kind) for path, _, summary, kind in open_routes]))

    async def no_route(scope: Scope, receive: Receive, send: Send) -> None:
        await Endpoint(server_state, _connection_type(scope), _no_route)(scope, receive, send)

    open_routes = [
        ("/", status, "Show the status page", "text/html"),
        ("/health", health, "Say whether the server takes requests", JSON),
        ("/live", live, "Say that the process runs", JSON),
        ("/metrics", metrics, "Get the Prometheus series", "text/plain"),
        ("/version", version, "Get the server's version", JSON),
        ("/openapi.json", description, "Get this description", JSON),
    ]
    routes = [Route(path, endpoint) for path, endpoint, _, _ in open_routes]
    for _, route, kind in _PATTERNS:
        routes.append(Route(route.path, Endpoint(server_state, kind, route.handler), methods=[route.method]))
    app = Starlette(routes=[*routes, Mount("", no_route)])
    app.router.default = no_route  # for a path with a line break, which the mount does not match
    if browsers.origins:
        app.add_middleware(CORSMiddleware, allow_origins=browsers.origins, allow_methods=["*"], allow_headers=["*"])

    async def screen(scope: Scope, receive: Receive, send: Send) -> None:
        """Keeps web pages from every route, since those that need no key tell of the server's use too."""
        connection = _connection_type(scope)(scope, receive, send)
        headers = connection.request.headers
        try:
            if not server_state.keys.find(connection.api_key()):
                on_loopback = _is_loopback(scope["server"][0])
                browsers.check(headers.get("host", ""), headers.get("origin"), on_loopback=on_loopback)
        except Error as error:
            server_state.tracker.record_refusal(connection.protocol, error)
            await connection.fail(error)
        else:
            await app(scope, receive, send)

    return screen


def _connection_type(scope: Scope) -> type[HttpConnection]:
    """Returns the protocol in which to refuse a request. Off the routes, Anthropic's clients are known by a header."""
    for pattern, _, kind in _PATTERNS:
        if pattern.match(scope["path"]):
            return kind
    return AnthropicConnection if "anthropic-version" in Headers(scope=scope) else OpenAIConnection


def _is_loopback(host: str) -> bool:
    address = ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


async def _no_route(server_state: ServerState, connection: HttpConnection) -> None:
    asked = connection.request.scope["path"]
    with server_state.tracker.track(connection.protocol, connection.tenant(server_state.keys), connection.request_id):
        if methods := [route.method for pattern, route, _ in _PATTERNS if pattern.match(asked)]:
            raise Error(f"{brief(asked, 80)} takes {' or '.join(methods)}", "UNIMPLEMENTED")
        known = ", ".join(route.path for route in API if "{" not in route.path)
        raise Error(f"there is no route {brief(asked, 80)}; the API has {known}", "NOT_FOUND")
