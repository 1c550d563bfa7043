"""Describes the HTTP routes in OpenAPI 3.1, from the types by which their requests are read."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec
from starlette.routing import compile_path

from jaxserve.server.http_api.connection import EVENTS, JSON
from jaxserve.server.http_api.responses.items import TYPE_IS_OPTIONAL
from jaxserve.server.http_api.routes import API, Route
from jaxserve.utils.version import VERSION

type Schema = dict[str, Any]

REFERENCE = "#/components/schemas/"
KEYS = {"bearer": {"type": "http", "scheme": "bearer"}, "key": {"type": "apiKey", "in": "header", "name": "x-api-key"}}
OBJECT = {"type": "object"}
ERROR = {
    "type": "object",
    "required": ["error"],
    "properties": {
        "error": {
            "type": "object",
            "required": ["type", "message"],
            "properties": {"type": {"type": "string"}, "message": {"type": "string"}},
        }
    },
}


def describe(open_routes: Sequence[tuple[str, str, str]]) -> Schema:
    """Returns the document. Each of the `open_routes`, which need no key, is a path, a summary and a content type."""
    kinds = list(dict.fromkeys(kind for route in API for kind in (*route.body, route.query) if kind))
    references, schemas = msgspec.json.schema_components(kinds, ref_template=REFERENCE + "{name}")
    names = [reference["$ref"].removeprefix(REFERENCE) for reference in references]
    own = {kind: schemas.pop(name) for kind, name in zip(kinds, names, strict=True)}
    for kind in TYPE_IS_OPTIONAL:  # which msgspec has no way to say
        schemas[kind.__name__]["required"].remove("type")
    paths: dict[str, Schema] = {}
    for path, summary, content_type in open_routes:
        reply = {"description": "The reply", "content": {content_type: {}}}
        paths[path] = {"get": _heading("GET", path, summary) | {"security": [], "responses": {"200": reply}}}
    for route in API:
        path = compile_path(route.path)[1]
        operation = _heading(route.method, path, route.summary) | _operation(route, own)
        paths.setdefault(path, {})[route.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "jaxserve", "version": VERSION},
        "paths": paths,
        "security": [{name: []} for name in KEYS] + [{}],  # the last is for a server that has no key
        "components": {"schemas": schemas | {"Error": ERROR}, "securitySchemes": KEYS},
    }


def _heading(method: str, path: str, summary: str) -> Schema:
    return {"operationId": "_".join(re.findall(r"\w+", f"{method.lower()} {path}")), "summary": summary}


def _operation(route: Route, own: dict[Any, Schema]) -> Schema:
    in_path = compile_path(route.path)[2]
    in_query = own[route.query]["properties"] if route.query else {}
    parameters = [{"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in in_path]
    parameters += [{"name": name, "in": "query", "schema": schema} for name, schema in in_query.items()]
    properties = {name: schema for kind in route.body for name, schema in own[kind]["properties"].items()}
    content: Schema = {JSON: {"schema": OBJECT}} | ({EVENTS: {}} if "stream" in properties else {})
    operation: Schema = {
        "parameters": parameters,
        "responses": {
            "200": {"description": "The reply", "content": content},
            "default": {"description": "An error", "content": {JSON: {"schema": {"$ref": REFERENCE + "Error"}}}},
        },
    }
    if route.body:
        required = [name for kind in route.body for name in own[kind]["required"]]
        body = OBJECT | {"properties": properties, "required": required}
        operation["requestBody"] = {"required": True, "content": {JSON: {"schema": body}}}
    return operation
