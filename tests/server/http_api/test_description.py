"""`/version` and `/openapi.json`."""

import re

import jsonschema
import openapi_spec_validator
import pytest

import jaxserve
from jaxserve.server.http_api.routes import API
from tests.server.http_api.test_fuzz import SOUND


@pytest.fixture
def description(web):
    return web.get("/openapi.json").json()


def is_valid(description, path, body):
    schema = description["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    return jsonschema.Draft202012Validator(schema | {"components": description["components"]}).is_valid(body)


def test_version(web, description):
    assert (
        web.get("/version").json() == {"version": jaxserve.__version__} == {"version": description["info"]["version"]}
    )


@pytest.mark.slow
def test_the_description_is_valid_openapi(description):
    openapi_spec_validator.validate(description)


def test_it_has_every_route_and_no_other(web, description):
    listed = {(method.upper(), path) for path, methods in description["paths"].items() for method in methods}
    open_routes = {("GET", path) for path in ("/", "/health", "/live", "/metrics", "/version", "/openapi.json")}
    assert listed >= open_routes and len(listed) == len(API) + len(open_routes)
    for method, path in listed:
        reply = web.request(method, re.sub("{.*}", "a", path))
        assert reply.status_code != 405 and not reply.text.startswith('{"error":{"message":"there is no route')
        reads_a_body = reply.status_code == 400 and "the body must be" in reply.text
        assert reads_a_body == ("requestBody" in description["paths"][path][method.lower()]), path


@pytest.mark.parametrize("path", SOUND)
def test_a_bodys_schema_agrees_with_its_route(web, description, path):
    for fields, is_sound in ({}, True), ({"model": 5}, False):
        body = SOUND[path] | fields
        assert is_valid(description, path, body) == web.post(path, json=body).is_success == is_sound


def test_schemas_reach_into_items_and_sampling_fields(description):
    assert is_valid(description, "/v1/responses", {"input": [{"role": "user", "content": "a"}, {"id": "a"}], "seed": 1})
    for body in {"input": [{"type": "function_call"}]}, {"input": "a", "seed": "1"}:
        assert not is_valid(description, "/v1/responses", body)
    assert not is_valid(description, "/v1/messages", {"max_tokens": 1})
