"""Makes each row's result: in OpenAI's batch format if the row came in that, and otherwise in a plain one."""

import uuid
from typing import Any

from jaxserve.server.http_api.connection import http_status
from jaxserve.server.http_api.openai.connection import error_body
from jaxserve.tools.batch.rows import Row
from jaxserve.utils.errors import Error

type Json = dict[str, Any]


def make_result(row: Row, outcome: Json | Error) -> Json:
    """Returns the row's result. `outcome` is the body of the HTTP API's reply, or why there is none."""
    if row.in_batch_format:
        status, body = (http_status(outcome), error_body(outcome)) if isinstance(outcome, Error) else (200, outcome)
        own_id = uuid.uuid4().hex
        request_id = body.get("id", "").partition("-")[2] or own_id
        response = {"status_code": status, "request_id": request_id, "body": body}
        return {"id": f"batch_req_{own_id}", **row.labels, "response": response, "error": None}
    if isinstance(outcome, Error):
        return row.labels | {"error": {"code": outcome.code, "message": str(outcome)}}
    samples = [_sample(choice, outcome, row.body) for choice in outcome["choices"]]
    prompt = {"prompt_token_ids": _about_prompt(outcome["choices"][0], outcome)["prompt_token_ids"]}
    return row.labels | prompt | samples[0] | ({"samples": samples} if len(samples) > 1 else {})


def is_failure(result: Json) -> bool:
    return result["response"]["status_code"] != 200 if "response" in result else "error" in result


def _about_prompt(choice: Json, reply: Json) -> Json:
    """A chat has one prompt, and tells of it beside the choices."""
    return reply if "message" in choice else choice


def _sample(choice: Json, reply: Json, body: Json) -> Json:
    message = choice.get("message", {})
    about_prompt = _about_prompt(choice, reply)
    prompt_ids = about_prompt["prompt_token_ids"]
    is_first = choice["index"] == 0
    sample = {
        "text": (message["content"] or "") if message else choice["text"],
        "token_ids": choice["token_ids"],
        "finish_reason": choice["finish_reason"],
        "weights_version": reply.get("weights_version"),
        "usage": {
            "prompt_tokens": len(prompt_ids),
            "completion_tokens": len(choice["token_ids"]),
            "cached_tokens": reply["usage"]["prompt_tokens_details"]["cached_tokens"] if is_first else 0,
        },
    }
    optional = {name: message.get(name) for name in ("reasoning", "tool_calls", "function_call")}
    optional["token_versions"] = choice.get("token_versions")
    if isinstance(choice["stop_reason"], str):
        optional["matched_stop"] = choice["stop_reason"]
    if logprobs := choice["logprobs"]:
        optional["logprobs"] = _chat_logprobs(logprobs) if message else _text_logprobs(logprobs, body["logprobs"])
    if choice["index"] % (body.get("n") or 1) == 0 and (ranked := about_prompt.get("prompt_logprobs")):
        optional["prompt_logprobs"] = list(map(_prompt_logprob, prompt_ids, ranked))
    return sample | {name: value for name, value in optional.items() if value}


def _logprob(token: str | int, logprob: float | None, top: list[Json] | None = None) -> Json:
    return {"token_id": int(str(token).removeprefix("token_id:")), "logprob": logprob, "top": top or []}


def _chat_logprobs(logprobs: Json) -> list[Json]:
    return [
        _logprob(one["token"], one["logprob"], [_logprob(top["token"], top["logprob"]) for top in one["top_logprobs"]])
        for one in logprobs["content"]
    ]


def _text_logprobs(logprobs: Json, count: int) -> list[Json]:
    """Converts a completion's logprobs, which may list the token itself after the `count` alternatives."""
    columns = logprobs["tokens"], logprobs["token_logprobs"], logprobs["top_logprobs"]
    return [
        _logprob(token, logprob, [_logprob(*pair) for pair in (top or {}).items()][:count])
        for token, logprob, top in zip(*columns, strict=True)
    ]


def _prompt_logprob(token_id: int, position: Json | None) -> Json:
    if position is None:
        return _logprob(token_id, None)
    top = sorted((one["rank"], id, one["logprob"]) for id, one in position.items() if one["rank"])
    return _logprob(token_id, position[str(token_id)]["logprob"], [_logprob(id, logprob) for _, id, logprob in top])
