"""Defines `LLM`, which runs the engine in the caller's own process."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any

from jaxserve.config.sources import load_options
from jaxserve.core.messages import Weights
from jaxserve.core.outputs import Chunk, PooledChunk, collect
from jaxserve.core.params import Prompt, check_update
from jaxserve.core.pooling import PoolingInput, RerankParams, read_params
from jaxserve.generator import EmbeddingRequest, GenerationRequest, Pending, TextGenerator, make_request, naming_prompt
from jaxserve.launch import build_engine
from jaxserve.processing.input_processor import InputProcessor
from jaxserve.processing.served_model import find_update, open_model
from jaxserve.stepper import Stepper
from jaxserve.utils.errors import Error, InvalidArgument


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
        self._stepper: Stepper | None = Stepper(engine, opened)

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
        version = stepper.update(stepper.engine.weight_manager.prepare_update(new), version, pause)
        self._model.adapters.base_weights = new if isinstance(new, Weights) else Weights()
        return version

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

    def _open_stepper(self) -> Stepper:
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
