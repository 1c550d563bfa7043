"""`Orchestrator`, through the stubs of google-jetstream 0.2.2. Later fields are added as their bytes."""

import pytest
from jetstream.core.proto import jetstream_pb2 as pb

from tests import tiny
from tests.server.grpc_api.servers import BOS, CONTEXT, failure, ids_of, with_fields
from tests.server.helpers import eventually

START_TIME = b"\x3a\x05\x0d\x00\x00\x80\x3f"  # metadata (7) {start_time (1): 1.0}
THREE_SAMPLES = b"\x40\x03"  # num_samples (8)
HAS_BOS = b"\x50\x01"  # has_bos (10)


def request(prompt, later=b"", **fields):
    given = {"text_content": {"text": prompt}} if isinstance(prompt, str) else {"token_content": {"token_ids": prompt}}
    return with_fields(pb.DecodeRequest(**given, **fields), later)


def decode(parrot, *arguments, **keywords):
    """The text and the ids, read as JetStream's own clients read them."""
    samples = [reply.stream_content.samples[0] for reply in parrot.jetstream.Decode(request(*arguments, **keywords))]
    return "".join(sample.text for sample in samples), [id for sample in samples for id in sample.token_ids]


def test_text_gives_whole_characters_and_ids(parrot):
    assert decode(parrot, "né🫠", max_tokens=8) == ("né🫠", [BOS, *ids_of("né🫠")])


def test_ids_give_ids_and_no_text(parrot):
    assert decode(parrot, ids_of("ab"), START_TIME, max_tokens=300) == ("", [BOS, *ids_of("ab")] * 100)


@pytest.mark.parametrize(
    ("prompt", "later"), [("ab", b""), (ids_of("ab"), b""), ("<s>ab", HAS_BOS), (ids_of("<s>ab"), HAS_BOS)]
)
def test_the_prompt_starts_with_one_bos(parrot, prompt, later):
    decode(parrot, prompt, later, max_tokens=1)
    assert parrot.last_request()["prompt"] == [BOS, *ids_of("ab")]


def test_without_max_tokens_it_runs_to_the_end_token_which_has_no_text(parrot):
    assert decode(parrot, "a</s>b") == ("a", [BOS, *ids_of("a"), tiny.END])
    assert parrot.last_request()["max_total_tokens"] == CONTEXT


def test_it_is_greedy_whatever_the_models_defaults_and_keeps_the_priority(parrot):
    decode(parrot, "a", max_tokens=1, priority=3)
    seen = parrot.last_request()
    assert (seen["sampling"]["temperature"], seen["sampling"]["repetition_penalty"], seen["priority"]) == (0, 1, 3)


def test_every_message_has_every_sample_in_its_place(parrot):
    replies = parrot.jetstream.Decode(request("ab", THREE_SAMPLES, max_tokens=30))
    columns = zip(*(reply.stream_content.samples for reply in replies), strict=True)
    assert ["".join(sample.text for sample in column) for column in columns] == ["ab" * 10] * 3


def test_a_cancel_frees_the_request(parrot):
    call = parrot.jetstream.Decode(request("a"))
    next(call)
    assert not parrot.idle()
    call.cancel()
    eventually(parrot.idle, seconds=2)
    eventually(lambda: 'protocol="jetstream" code="CANCELLED"' in parrot.server.log)


@pytest.mark.parametrize(
    ("named", "message"),
    [
        ("session_cache", request("a", session_cache="earlier")),
        ("num_samples", request("a", b"\x40\x81\x01")),
        ("field 11 of DecodeRequest", request("a", b"\x58\x01")),
        ("max_tokens", request("a", max_tokens=-1)),
        ("max_tokens", request("a", max_tokens=CONTEXT)),
        ("token id", request([-1])),
        ("vocabulary", request([tiny.VOCAB])),
        ("context", request([10] * (CONTEXT + 1))),
        ("empty", request([])),
        ("empty", request("")),
        ("no prompt", pb.DecodeRequest()),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(parrot, named, message):
    code, text = failure(parrot.jetstream.Decode, message)
    assert code == "INVALID_ARGUMENT" and named in text
