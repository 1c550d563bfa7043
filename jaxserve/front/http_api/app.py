"""The HTTP routes."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from importlib.resources import files

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.applications import Starlette
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from jaxserve.core.errors import Error, InvalidArgument, brief
from jaxserve.core.messages import Trace
from jaxserve.front.gate import Gate
from jaxserve.front.http_api import completions, lookups
from jaxserve.front.http_api.exchange import Exchange, Guarded


async def _switch_tracing(on: bool, gate: Gate, exchange: Exchange) -> None:
    engine = gate.engine
    if not (folder := engine.model.start.options.profile_dir):
        raise InvalidArgument("profiling is off; start the server with --profile-dir")
    if failure := await engine.router.ask(Trace(on)):
        raise Error(failure)
    await exchange.reply({"tracing": on, "folder": folder})


# These need the key.
API: tuple[tuple[str, str, Callable[[Gate, Exchange], Awaitable[None]]], ...] = (
    ("POST", "/v1/completions", completions.complete_text),
    ("POST", "/v1/chat/completions", completions.complete_chat),
    ("GET", "/v1/models", lookups.list_models),
    ("GET", "/v1/models/{name:path}", lookups.get_model),
    ("POST", "/tokenize", lookups.tokenize),
    ("POST", "/detokenize", lookups.detokenize),
    ("GET", "/tokenizer_info", lookups.tokenizer_info),
    ("POST", "/start_profile", partial(_switch_tracing, True)),
    ("POST", "/stop_profile", partial(_switch_tracing, False)),
)
PAGE_POLICY = (
    "default-src 'none'; connect-src 'self'; img-src data:; script-src 'unsafe-inline'; style-src 'unsafe-inline'"
)


def make_app(gate: Gate, allowed_origins: Sequence[str]) -> Starlette:
    page = files(__package__).joinpath("status.html").read_bytes()

    async def status(request: Request) -> Response:
        return HTMLResponse(page, headers={"content-security-policy": PAGE_POLICY})

    async def health(request: Request) -> Response:
        try:
            return JSONResponse({"status": "SERVING", "model": gate.healthy_engine.model.name})
        except Error as error:
            return JSONResponse({"status": "NOT_SERVING", "reason": str(error)}, 503)

    async def live(request: Request) -> Response:
        return JSONResponse({"status": "LIVE"})

    async def metrics(request: Request) -> Response:
        return Response(generate_latest(gate.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    routes = [Route("/", status), Route("/health", health), Route("/live", live), Route("/metrics", metrics)]
    routes += [Route(path, Guarded(gate, handler), methods=[method]) for method, path, handler in API]
    app = Starlette(routes=[*routes, Route("/{path:path}", Guarded(gate, _no_route))])
    if allowed_origins:
        app.add_middleware(CORSMiddleware, allow_origins=allowed_origins, allow_methods=["*"], allow_headers=["*"])
    return app


async def _no_route(gate: Gate, exchange: Exchange) -> None:
    asked = exchange.request.scope["path"]
    for method, path, _ in API:
        if path == asked:
            raise Error(f"{path} takes {method}", "UNIMPLEMENTED")
    known = ", ".join(path for _, path, _ in API if "{" not in path)
    raise Error(f"there is no route {brief(asked, 80)}; the API has {known}", "NOT_FOUND")
