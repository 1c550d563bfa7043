"""Defines `LLM`, which runs the engine in the caller's own process."""

import os
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any

from msgspec import structs

from jaxserve.config.sources import load_options
from jaxserve.core.messages import Weights
from jaxserve.core.outputs import Chunk, PooledChunk, collect
from jaxserve.core.params import Prompt, check_update
from jaxserve.core.pooling import PoolingInput, RerankParams, read_params
from jaxserve.engine.loop import Engine
from jaxserve.generator import EmbeddingRequest, GenerationRequest, Pending, TextGenerator, make_request, naming_prompt
from jaxserve.launch import build_engine
from jaxserve.processing.adapters import AdapterFeed
from jaxserve.processing.input_processor import InputProcessor, ProcessedRequest
from jaxserve.processing.output_processor import OutputProcessor, RequestState
from jaxserve.processing.served_model import ServedModel, find_update, open_model
from jaxserve.processing.stats import CallRecord
from jaxserve.utils.errors import Error, InvalidArgument, brief

ASLEEP = "this LLM is asleep; call wake_up first"


class LLM(TextGenerator):
    """Loads a model and compiles its steps. The keywords are the engine options, such as `dtype` or `max_num_seqs`.

    It may be shared between threads, whose requests are then batched together.
    """

    def __init__(
        self, model: str | PathLike[str] | None = None, *, devices: Sequence[Any] | None = None, **options: Any
    ) -> None:
        """`devices` are the JAX devices to share the model among."""
        self._model = opened = open_model(load_options({"model": model, **options}))
        engine = build_engine(opened.start, None if devices is None else list(devices))
        self._input_processor = InputProcessor(opened, engine.ready.shapes, engine.ready.spec)
        self._stepper: _Stepper | None = _Stepper(engine, opened)

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        priority: int = 0,
        cache_salt: str = "",
        adapter: str = "",
        **params: Any,
    ) -> list[float]:
        """Returns each document's score for the query, in order. A higher score is a better match.

        The other keywords are `instruction`, `truncate_prompt_tokens` and `use_activation`.
        """
        if isinstance(documents, str) or not isinstance(documents, Iterable):
            raise InvalidArgument("documents must be a list of strings")
        pooler = self._model.pooler
        checked = read_params(params, RerankParams)
        inputs = pooler.rerank_inputs(query, list(documents), checked)
        return pooler.scores(self._pool(inputs, priority, cache_salt, adapter), checked)

    def _embed(self, request: EmbeddingRequest) -> list[list[float]]:
        pooler = self._model.pooler
        inputs = pooler.embedding_inputs(request.inputs, request.params)
        vectors = self._pool(inputs, request.priority, request.cache_salt, request.adapter)
        return [pooler.embedding(pooled, request.params).tolist() for pooled in vectors]

    def _pool(self, inputs: Sequence[PoolingInput], priority: int, cache_salt: str, adapter: str) -> list[bytes]:
        requests = [make_request(one, None, "", priority, cache_salt, adapter) for one in inputs]
        with self._open_all(requests) as streams:
            return [chunk.pooled for stream in streams for chunk in stream if isinstance(chunk, PooledChunk)]

    def tokenize(self, prompt: Prompt) -> list[int]:
        """Returns the ids that `generate` would use for a string or a chat."""
        return list(self._input_processor.encode(prompt))

    @property
    def weights_version(self) -> int:
        """The version of the weights that are serving, which is 0 until the first update."""
        return self._open_stepper().engine.weights_version

    def update_weights(
        self,
        weights: Mapping[str, Any] | Iterable[tuple[str, Any]] | str | PathLike[str],
        *,
        pause: bool = False,
        version: int | None = None,
    ) -> int:
        """Takes JAX or NumPy arrays under their Hugging Face names, or a checkpoint's folder. Returns the new version.

        Arrays come in a mapping, or as pairs of a name and an array. They are copied, and JAX arrays stay on devices.
        Open requests finish first, or with `pause` go on with the new weights. Either way no old KV is used again.
        The `version` is by default one more than the last. Weights that do not fit raise `InvalidArgument`, and
        change nothing.
        """
        from jaxserve.models.loader.update import collect_pairs  # not at the top, since it imports JAX

        stepper = self._open_stepper()
        version = check_update(pause, version)
        new: Weights | Mapping[str, Any]
        if isinstance(weights, str | PathLike):
            new = find_update(os.fspath(weights), self._model)
        else:
            new = weights if isinstance(weights, Mapping) else collect_pairs(weights)
        return stepper.update(stepper.engine.weight_manager.prepare_update(new), version, pause)

    def load_adapter(self, name: str, path: str | PathLike[str], *, replace: bool = False) -> None:
        """Reads a PEFT adapter from a folder or the Hub, for requests to ask for by `name`. Nothing is compiled.

        With `replace`, the name may be in use already. Open requests then finish on the adapter that they began with.
        """
        stepper = self._open_stepper()
        adapters = self._model.adapters
        adapter = adapters.read(name, os.fspath(path))
        stepper.between_steps(partial(adapters.add, name, os.fspath(path), adapter, replacing=replace))

    def unload_adapter(self, name: str) -> None:
        """Frees an adapter, once the open requests that have it end."""
        self._open_stepper().between_steps(partial(self._model.adapters.remove, name))

    def sleep(self, *, pause: bool = False) -> None:
        """Gives the KV pool's memory back. The weights stay, and can be updated.

        Open requests finish first, or with `pause` wait for `wake_up`.
        """
        self._open_stepper().sleep(pause)

    def wake_up(self) -> None:
        """Takes the KV pool's memory again, after `sleep`."""
        self._open_stepper().wake_up()

    def _open_stepper(self) -> "_Stepper":
        if (stepper := self._stepper) is None:
            raise Error("this LLM is closed", "UNAVAILABLE")
        return stepper

    def close(self) -> None:
        """Gives the memory of the weights and the KV pool back, once the open streams have ended."""
        stepper, self._stepper = self._stepper, None
        if stepper:
            stepper.close()

    @contextmanager
    def _open(self, request: GenerationRequest) -> Iterator[Iterator[Chunk]]:
        stepper = self._open_stepper()
        processed = self._input_processor.process(request.prompt, request.params, request.priority, request.cache_salt)
        state = stepper.open(processed.wait_for_grammar(), request.request_id, request.adapter)
        try:
            chunks = stepper.read(state)
            yield _with_prompt(chunks, processed.spec.prompt) if request.returns_prompt else chunks
        finally:
            stepper.abandoned.append(state)

    @contextmanager
    def _start_all(self, requests: Sequence[GenerationRequest]) -> Iterator[list[Pending]]:
        with self._open_all(requests) as streams:
            yield [partial(collect, stream) for stream in streams]

    @contextmanager
    def _open_all(self, requests: Sequence[GenerationRequest]) -> Iterator[list[Iterator[Chunk]]]:
        with ExitStack() as stack:
            streams = []
            for index, request in enumerate(requests):
                with naming_prompt(index, len(requests)):
                    streams.append(stack.enter_context(self._open(request)))
            yield streams


def _with_prompt(chunks: Iterator[Chunk], ids: list[int]) -> Iterator[Chunk]:
    yield replace(next(chunks), prompt_token_ids=ids)
    yield from chunks


class _Stepper:
    """Steps the engine whenever a reader has nothing to read.

    All state is touched on one thread of its own. Ctrl-C reaches only the caller's, so it cannot cut a step in two.
    """

    def __init__(self, engine: Engine, model: ServedModel) -> None:
        self.engine = engine
        # This is a queue, since the garbage collector may close a stream at any moment.
        self.abandoned: deque[RequestState] = deque()
        self._adapters = model.adapters
        self._held: dict[RequestState, str] = {}  # the digest of each open request's adapter
        feed = AdapterFeed(engine.handle, model.adapters.contents)
        model.adapters.on_drop = feed.drop_unused
        self._output_processor = OutputProcessor(feed.send, model.tokenizer, engine.ready.shapes.slots)
        self._thread = ThreadPoolExecutor(1, "jaxserve")
        self._failure: str | None = None
        self._sleeper: threading.Thread | None = None  # while the engine is asleep, the thread that asked for that
        self._may_read = threading.Event()  # which is clear while paused requests have a `wake_up` to wait for
        self._may_read.set()

    def open(self, request: ProcessedRequest, request_id: str, adapter: str = "") -> RequestState:
        def open() -> RequestState:
            self._close_abandoned()
            if self._sleeper:
                raise Error(ASLEEP, "UNAVAILABLE")
            digest = self._adapters.digest_of(adapter)
            adapted = request._replace(spec=structs.replace(request.spec, adapter=digest))
            state = self._output_processor.open(adapted, CallRecord(request_id or uuid.uuid4().hex))
            self._adapters.acquire(digest)
            self._held[state] = digest
            return state

        return self._thread.submit(open).result()

    def between_steps(self, change: Callable[[], None]) -> None:
        self._thread.submit(self._close_abandoned).result()
        self._thread.submit(change).result()

    def read(self, state: RequestState) -> Iterator[Chunk]:
        done = False
        while not done:
            chunk, done = self._thread.submit(self._read_or_step, state).result()
            if chunk:
                yield chunk
            elif self._sleeper is threading.current_thread() and not done:  # it would wait for itself
                raise Error(ASLEEP, "UNAVAILABLE")
            elif not done:
                self._may_read.wait()

    def update(self, load: Callable[[], None], version: int | None, pause: bool) -> int:
        def run() -> int:
            self._finish_unless(pause)
            new = self.engine.weights_version + 1 if version is None else version
            self._guarded(partial(self.engine.replace_weights, load, new))
            return new

        return self._thread.submit(run).result()

    def sleep(self, pause: bool) -> None:
        def run(caller: threading.Thread) -> None:
            self._finish_unless(pause)
            self._guarded(self.engine.forget_kv)
            self._guarded(self.engine.weight_manager.sleep)
            self._sleeper = caller
            self._may_read.clear()

        self._thread.submit(run, threading.current_thread()).result()

    def _finish_unless(self, pause: bool) -> None:
        """Finishes the open requests, unless they are to pause or have paused. New ones wait for the thread."""
        self._close_abandoned()
        while not (pause or self._sleeper or self.engine.idle):
            self._step()
            self._close_abandoned()

    def close(self) -> None:
        """Ends the requests that wait for a `wake_up`, which can no longer come."""
        self._adapters.on_drop = lambda: None  # or the `LLM` would keep the engine alive through its adapters
        if self._sleeper:
            self._fail("this LLM was closed while it was asleep")

    def _fail(self, reason: str) -> Error:
        self._failure = reason
        self._may_read.set()
        return Error(reason, "UNAVAILABLE")

    def wake_up(self) -> None:
        def run() -> None:
            self._close_abandoned()
            try:
                self.engine.weight_manager.wake_up()
            except RuntimeError as error:
                raise Error(f"the pool no longer fits; free some memory and try again: {brief(error)}") from error
            self._sleeper = None
            self._may_read.set()

        self._thread.submit(run).result()

    def _read_or_step(self, state: RequestState) -> tuple[Chunk | None, bool]:
        if not state.unread and state.unfinished:
            self._close_abandoned()
            if not self._sleeper:
                self._step()
        return state.read(), state.done

    def _step(self) -> None:
        if pause := self.engine.pause:  # a batch is filling, perhaps from other threads, which need this one
            time.sleep(min(pause, 0.002))
        self._guarded(lambda: self._output_processor.deliver(self.engine.step()))

    def _guarded(self, action: Callable[[], object]) -> None:
        try:
            action()
        except Exception as error:  # the pool was donated or the weights half replaced, so nothing can go on
            raise self._fail(f"the engine failed, so make a new LLM: {brief(error)}") from error

    def _close_abandoned(self) -> None:
        """Frees the requests whose readers have left. Raises if the engine has failed."""
        if self._failure:
            raise Error(self._failure, "UNAVAILABLE")
        while self.abandoned:
            self._output_processor.close(state := self.abandoned.popleft())
            self._adapters.release(self._held.pop(state))
