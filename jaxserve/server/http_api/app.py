"""Builds the HTTP application: the routes of each protocol, the probes, the metrics and the status page."""

from collections.abc import Sequence
from functools import partial
from importlib.resources import files
from ipaddress import ip_address

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.applications import Starlette
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from jaxserve.server.http_api.browsers import BrowserPolicy
from jaxserve.server.http_api.connection import Endpoint, Handler, HttpConnection
from jaxserve.server.http_api.openai import generate, lookups
from jaxserve.server.http_api.openai.connection import OpenAIConnection
from jaxserve.server.state import ServerState
from jaxserve.utils.errors import Error, InvalidArgument, brief


async def _switch_tracing(on: bool, server_state: ServerState, connection: HttpConnection) -> None:
    engine = server_state.engine
    if not (folder := engine.model.start.options.profile_dir):
        raise InvalidArgument("profiling is off; start the server with --profile-dir")
    await engine.set_profiling(on)
    await connection.reply({"tracing": on, "folder": folder})


# The routes that need the key, under the connection of the protocol that they belong to.
ROUTES: dict[type[HttpConnection], Sequence[tuple[str, str, Handler]]] = {
    OpenAIConnection: (
        ("POST", generate.TEXT_URL, partial(generate.complete, generate.TEXT_URL)),
        ("POST", generate.CHAT_URL, partial(generate.complete, generate.CHAT_URL)),
        ("GET", "/v1/models", lookups.list_models),
        ("GET", "/v1/models/{name:path}", lookups.get_model),
        ("POST", "/tokenize", lookups.tokenize),
        ("POST", "/detokenize", lookups.detokenize),
        ("GET", "/tokenizer_info", lookups.tokenizer_info),
        ("POST", "/start_profile", partial(_switch_tracing, True)),
        ("POST", "/stop_profile", partial(_switch_tracing, False)),
    ),
}
API = [route for routes in ROUTES.values() for route in routes]
_CONNECTION_TYPES = {path: kind for kind, routes in ROUTES.items() for _, path, _ in routes}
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

    routes = [Route("/", status), Route("/health", health), Route("/live", live), Route("/metrics", metrics)]
    for method, path, handler in API:
        routes.append(Route(path, Endpoint(server_state, _CONNECTION_TYPES[path], handler), methods=[method]))
    no_route = Endpoint(server_state, OpenAIConnection, _no_route)
    app = Starlette(routes=[*routes, Route("/{path:path}", no_route)])
    app.router.default = no_route  # for a path with a line break, which that pattern does not match
    if browsers.origins:
        app.add_middleware(CORSMiddleware, allow_origins=browsers.origins, allow_methods=["*"], allow_headers=["*"])

    async def screen(scope: Scope, receive: Receive, send: Send) -> None:
        """Keeps web pages from every route, since those that need no key tell of the server's use too."""
        connection = _CONNECTION_TYPES.get(scope["path"], OpenAIConnection)(scope, receive, send)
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


def _is_loopback(host: str) -> bool:
    address = ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


async def _no_route(server_state: ServerState, connection: HttpConnection) -> None:
    asked = connection.request.scope["path"]
    with server_state.tracker.track(connection.protocol, connection.tenant(server_state.keys), connection.request_id):
        for method, path, _ in API:
            if path == asked:
                raise Error(f"{path} takes {method}", "UNIMPLEMENTED")
        known = ", ".join(path for _, path, _ in API if "{" not in path)
        raise Error(f"there is no route {brief(asked, 80)}; the API has {known}", "NOT_FOUND")
