"""New weights for a running model, and sleep."""

import asyncio
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxserve import LLM, AsyncClient, Error, InvalidArgument, SamplingParams
from jaxserve.core.outputs import collect, join
from jaxserve.engine_client.weight_update import resolve
from jaxserve.generator import make_requests
from jaxserve.models.loader.load import digest_of
from jaxserve.models.stored import Stored
from tests import families, tiny
from tests.forked import ForkedServer
from tests.marks import in_ci

OLD = tiny.make_weights()
NEW = {name: np.roll(values, 1, axis=0) for name, values in OLD.items()}
QUERY = "model.layers.0.self_attn.q_proj.weight"
ONE_NAN = NEW | {"model.norm.weight": np.append(NEW["model.norm.weight"][1:], np.float32("nan"))}
PARAMS = SamplingParams(max_tokens=60, temperature=0, ignore_eos=True)


def answer(llm):
    return llm.generate([tiny.PROMPT], PARAMS)[0]


@pytest.fixture(scope="module")
def tokens(tiny_llama, tmp_path_factory):
    """Of models that were loaded with the old weights and with the new."""
    folders = tiny_llama, tiny.write_model(tmp_path_factory.mktemp("new"), weights=NEW)
    old, new = (answer(LLM(folder, **tiny.OPTIONS)).token_ids for folder in folders)
    assert old != new
    return old, new


@pytest.mark.slow
def test_open_requests_finish_on_the_old_weights_and_nothing_compiles(tiny_llama, tokens):
    llm = LLM(tiny_llama, **tiny.OPTIONS, devices=jax.devices()[2:])
    runner = llm._stepper.engine.weight_manager
    assert runner.target.caches[0].devices() == set(jax.devices()[2:])
    stream = llm.stream(tiny.PROMPT, PARAMS)
    first = next(stream)
    llm.update_weights(NEW)
    output = answer(llm)
    assert (join([first, *stream]).token_ids, output.token_ids, output.usage.cached_tokens) == (*tokens, 0)

    pool = runner.target.caches[0]
    llm.sleep()
    assert pool.is_deleted()
    with pytest.raises(Error, match="wake_up"):
        answer(llm)
    for part in "layers.0", "layers.1", "embed", "model.norm", "lm_head":  # as a trainer sends them, some at a time
        llm.update_weights({name: values for name, values in OLD.items() if part in name})
    llm.wake_up()
    assert answer(llm).token_ids == tokens[0]
    llm.sleep()
    llm.wake_up()
    assert (answer(llm).usage.cached_tokens, runner.compilations_after_warmup) == (0, 0)


def logprobs_of(entries):
    return [entry.logprob for entry in entries]


PAUSED = [
    (None, {}),
    (None, {"num_pages": 8, "preemption": "swap", "speculative": "ngram"}),
    (None, {"batching": "static", "async_scheduling": False}),
    ("qwen3_5", {}),
]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "options"), in_ci(PAUSED, 0, rotating=(1, 3)))
def test_paused_requests_go_on_as_if_the_new_weights_had_read_their_tokens(tiny_llama, family, options):
    folder = families.FOLDER / family if family else tiny_llama
    old = load_file(folder / "model.safetensors")
    new = {name: jnp.asarray(np.roll(values, 1, axis=0)) for name, values in old.items()}
    llm = LLM(folder, **tiny.OPTIONS | options)
    params = replace(PARAMS, max_tokens=24, logprobs=0)
    prompts = [tiny.PROMPT, tiny.PROMPT[:35], tiny.PROMPT[5:]]
    unpaused = llm.generate(prompts, params)
    with llm._open_all(make_requests(prompts, params, 0, "", "")) as streams:
        begun = [next(streams[0]) for _ in range(5)]
        jax.config.update("jax_transfer_guard_host_to_device", "disallow_explicit")  # in every thread
        try:
            assert llm.update_weights(new, pause=True, version=7) == llm.weights_version == 7
        finally:
            jax.config.update("jax_transfer_guard_host_to_device", None)
        outputs = [collect([*begun, *streams[0]]), *map(collect, streams[1:])]
    assert 5 <= outputs[0].token_versions.count(0) < 24
    for number, (prompt, output, before) in enumerate(zip(prompts, outputs, unpaused, strict=True)):
        cut = output.token_versions.count(0)
        assert (output.token_versions, output.prompt_token_ids) == ([0] * cut + [7] * (24 - cut), prompt)
        assert output.token_ids[:cut] == before.token_ids[:cut]
        whole = prompt + output.token_ids
        (scored,) = llm.generate(whole, SamplingParams(max_tokens=1, prompt_logprobs=0), cache_salt=str(number))
        expected = logprobs_of(before.logprobs[:cut] + scored.prompt_logprobs[len(prompt) + cut :])
        np.testing.assert_allclose(logprobs_of(output.logprobs), expected, atol=1e-4)


@pytest.mark.slow
def test_a_prompt_that_is_half_read_at_a_pause_is_scored_by_the_new_weights_alone(tiny_llama):
    llm = LLM(tiny_llama, **tiny.OPTIONS)
    params = replace(PARAMS, max_tokens=1, prompt_logprobs=0)
    with llm._open_all(make_requests([tiny.PROMPT], params, 0, "", "")) as (stream,):
        for _ in range(4):
            llm._stepper.between_steps(llm._stepper._step)
        llm.update_weights(NEW, pause=True)
        output = collect(stream)
    assert (output.weights_version, output.prompt_logprobs) == (1, llm.generate(tiny.PROMPT, params)[0].prompt_logprobs)


@pytest.mark.slow
def test_requests_that_pause_for_sleep_wait_through_several_updates(tiny_llama, tokens):
    llm = LLM(tiny_llama, **tiny.OPTIONS)
    streams = [llm.stream(tiny.PROMPT, PARAMS) for _ in range(3)]
    begun = [next(stream) for stream in streams]
    llm.sleep(pause=True)
    with ThreadPoolExecutor(1) as thread:
        rest = thread.submit(list, streams[0])
        with pytest.raises(Error, match="wake_up"):  # this thread would wait for itself
            list(streams[1])
        assert [llm.update_weights(NEW), llm.update_weights(OLD)] == [1, 2] and not rest.done()
        llm.wake_up()
        output = join([begun[0], *rest.result()])
        assert (output.token_ids, set(output.token_versions)) == (tokens[0], {0, 2})

        last = llm.stream(tiny.PROMPT, PARAMS)
        next(last)
        llm.sleep(pause=True)
        rest = thread.submit(list, last)
        llm.close()
        with pytest.raises(Error, match="closed while it was asleep"):
            rest.result()


@pytest.mark.slow
def test_a_request_that_ends_in_the_step_before_a_pause_can_be_read_during_sleep(tiny_llama, tokens):
    llm = LLM(tiny_llama, **tiny.OPTIONS)
    stream = llm.stream(tiny.PROMPT, replace(PARAMS, max_tokens=2))
    first = next(stream)
    llm.update_weights(NEW, pause=True)
    llm.sleep()
    assert join([first, *stream]).token_ids == tokens[0][:2]


@pytest.mark.slow
def test_weights_that_do_not_fit_change_nothing_and_pairs_that_fit_are_taken(tiny_llama, tokens, tmp_path):
    llm = LLM(tiny_llama, **tiny.OPTIONS)
    answer(llm)
    for update, reason in (
        (NEW | {"model.norm.weight": np.ones(5)}, r"norm.weight: the weights have \(5,\)"),
        (NEW | {QUERY: np.ones(())}, "q_proj"),
        (NEW | {"model.layers.2.mlp.up_proj.weight": np.ones(1)}, "has no tensor layers.2.mlp"),
        (NEW | {QUERY: NEW[QUERY].astype(int)}, "is I64, which is not supported"),
        (NEW | {QUERY: [1.0]}, "JAX or NumPy array, not a list"),
        ({QUERY: NEW[QUERY]}, "no tensor layers.0.self_attn.k_proj"),
        (ONE_NAN, "norm.weight holds NaN"),
        (tiny.write_model(tmp_path / "nan", weights=ONE_NAN), "norm.weight holds NaN"),
        (iter(ONE_NAN.items()), "norm.weight holds NaN"),
        ([*NEW.items(), (QUERY, OLD[QUERY])], "q_proj.weight twice"),
        ([(QUERY, [1.0])], "JAX or NumPy array, not a list"),
        (NEW.values(), "no such pair"),
        (None, "not a NoneType"),
        ({}, "none of this model's tensors"),
        (tiny.write_model(tmp_path, tiny.LLAMA | {"rope_theta": 9.0}, NEW), "another model: its rope"),
    ):
        with pytest.raises(InvalidArgument, match=reason):
            llm.update_weights(update)
    output = answer(llm)
    assert (output.token_ids, output.usage.cached_tokens) == (tokens[0], 32)

    def from_a_trainer():
        for name, values in NEW.items():
            yield name, (buffer := values.copy())
            buffer.fill(0)

    llm.update_weights(from_a_trainer())
    assert answer(llm).token_ids == tokens[1]


@pytest.mark.slow
def test_server_swaps_between_requests_and_keeps_the_new_weights_over_a_restart(tiny_llama, tokens, tmp_path):
    tiny.write_model(tmp_path / "new", weights=NEW)
    tiny.write_model(tmp_path / "wrong", weights=NEW | {"model.norm.weight": np.ones(5, "f")})
    tiny.write_model(tmp_path / "nan", weights=ONE_NAN)

    async def run(server):
        async with AsyncClient(server.address, timeout=120) as client:

            async def ask():
                return (await client.generate([tiny.PROMPT], PARAMS))[0]

            async def fingerprint():
                return (await client.complete("/v1/completions", b'{"prompt": "a", "max_tokens": 1}')).fingerprint

            of_the_first = (await client.info()).fingerprint
            with pytest.raises(InvalidArgument, match=r"norm\.weight"):
                await client.update_weights("wrong")
            with pytest.raises(InvalidArgument, match="holds NaN"):
                await client.update_weights("nan")
            assert ((await ask()).token_ids, await fingerprint()) == (tokens[0], of_the_first)

            stream = client.stream(tiny.PROMPT, PARAMS)
            chunks = [await anext(stream)]
            server.engine.suspend()
            update = asyncio.create_task(client.update_weights("new"))
            await asyncio.sleep(1)
            later = asyncio.create_task(ask())
            await asyncio.sleep(0.2)
            server.engine.resume()
            assert join(chunks + [chunk async for chunk in stream]).token_ids == tokens[0]
            await update
            assert ((await later).token_ids, (await later).usage.cached_tokens) == (tokens[1], 0)
            assert (await client.stats()).compilations_after_warmup == 0
            assert (of_the_new := await fingerprint()) != of_the_first

            shutil.rmtree(tmp_path / "first")
            server.engine.suspend()
            resumed = asyncio.create_task(ask())
            await asyncio.sleep(0.2)
            server.engine.kill()
            assert ((await resumed).token_ids, await fingerprint()) == (tokens[1], of_the_new)

            tiny.write_model(tmp_path / "new", weights=OLD)
            server.engine.suspend()
            spliced = asyncio.create_task(ask())
            await asyncio.sleep(0.2)
            server.engine.kill()
            with pytest.raises(Error, match="the model's files have changed"):
                await spliced

    first = shutil.copytree(tiny_llama, tmp_path / "first")
    with ForkedServer(
        first, *tiny.flags(tiny.OPTIONS), "--allow-weight-updates", tmp_path, "--max-restarts", "2"
    ) as server:
        asyncio.run(run(server))


def test_a_path_stays_under_the_allowed_folder(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/link").symlink_to(tmp_path)
    folder = str((tmp_path / "a").resolve())
    assert resolve("step/../1", folder) == resolve(f"{folder}/1", folder) == f"{folder}/1"
    assert resolve("1", "gs://b/a/") == resolve("gs://b/a/1/", "gs://b/a") == "gs://b/a/1"
    for path, allowed, code in (
        *((path, folder, "PERMISSION_DENIED") for path in ("..", "link", f"{folder}b", "/")),
        *((path, "gs://b/a", "PERMISSION_DENIED") for path in ("../c", "gs://b/ab", "gs://c/a", "/tmp")),
        *((path, folder, "INVALID_ARGUMENT") for path in ("", "a\0", "a" * 5000)),
        ("1", None, "FAILED_PRECONDITION"),
    ):
        with pytest.raises(Error) as caught:
            resolve(path, allowed)
        assert caught.value.code == code


def test_one_changed_value_or_scale_changes_a_tensors_digest():
    plain = Stored(np.ones((300, 700), jnp.bfloat16).T, np.ones(700, "f"))
    values = plain.values.copy()
    values[5, 8] = 2
    others = plain._replace(values=values), plain._replace(scale=2 * plain.scale)
    assert len({digest_of(one) for one in (plain, *others)}) == 3
    assert digest_of(plain._replace(values=np.ones((700, 300), jnp.bfloat16))) == digest_of(plain)
