"""Clients for a running server. They import neither JAX nor transformers."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Self

import grpc
from msgspec.structs import asdict

from jaxserve.core.outputs import Chunk, Output, collect
from jaxserve.core.params import Prompt, SamplingParams, check_update
from jaxserve.generator import (
    Adapters,
    EmbeddingRequest,
    GenerationRequest,
    Inputs,
    Params,
    Pending,
    Prompts,
    TextGenerator,
    make_embedding_request,
    make_request,
    make_requests,
    naming_prompt,
)
from jaxserve.rpc import convert
from jaxserve.rpc.connection import Connection
from jaxserve.utils.errors import QueueFull, brief, error_for
from jaxserve.v1 import inference_pb2 as pb
from jaxserve.v1.inference_pb2_grpc import InferenceServiceStub

DEFAULT_ADDRESS = "localhost:50051"
# One call of `Embed` has at most so many inputs, and so many characters or ids, which keeps it below a server's limits.
EMBEDDED_INPUTS = 512
EMBEDDED_SIZE = 2**20


class _BaseClient:
    """Holds the channel and the settings of each call, for both clients."""

    _grpc: Any = grpc  # or its asyncio form

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        timeout: float | None = None,
        api_key: str | None = None,
        tls: bool = False,
        tls_ca: str | None = None,
        tls_cert: str | None = None,
        tls_key: str | None = None,
    ) -> None:
        self._connection = Connection(address, api_key, tls, tls_ca, tls_cert, tls_key)
        self._settings = {"timeout": timeout, "metadata": self._connection.metadata}
        self._channel = self._connection.open(self._grpc)
        self._stub = InferenceServiceStub(self._channel)


class Client(_BaseClient, TextGenerator):
    """Calls a running server. `timeout` is each call's deadline in seconds. Every failure is a `jaxserve.Error`.

    `api_key` defaults to JAXSERVE_API_KEY. `tls` trusts the public authorities, and `tls_ca` those of a PEM file
    instead. `tls_cert` and `tls_key` are the client's own PEM files, for mutual TLS. Any of the files implies `tls`.
    """

    def close(self) -> None:
        self._channel.close()

    def abort(self, request_id: str) -> None:
        self._call(self._stub.Abort, pb.AbortRequest(request_id=request_id))

    def tokenize(self, prompt: Prompt) -> list[int]:
        return list(self._call(self._stub.Tokenize, convert.tokenize_request(prompt)).ids)

    def info(self) -> pb.GetInfoResponse:
        return self._call(self._stub.GetInfo, pb.GetInfoRequest())

    def stats(self) -> pb.GetStatsResponse:
        return self._call(self._stub.GetStats, pb.GetStatsRequest())

    def update_weights(self, path: str, *, pause: bool = False, version: int | None = None) -> int:
        """Has the server load the checkpoint in the folder `path`, which is under its `--allow-weight-updates`.

        The keywords and the result are those of `LLM.update_weights`.
        """
        return self._call(self._stub.UpdateWeights, _update_request(path, pause, version)).weights_version

    def load_adapter(self, name: str, path: str, *, replace: bool = False) -> None:
        """Has the server load the PEFT adapter in the folder `path`, which is under its `--allow-weight-updates`."""
        self._call(self._stub.LoadAdapter, pb.LoadAdapterRequest(name=name, path=str(path), replace=replace))

    def unload_adapter(self, name: str) -> None:
        self._call(self._stub.UnloadAdapter, pb.UnloadAdapterRequest(name=name))

    def _embed(self, request: EmbeddingRequest) -> list[list[float]]:
        replies = (self._call(self._stub.Embed, part) for part in _embed_requests(request))
        return [list(one.values) for reply in replies for one in reply.embeddings]

    def _call(self, method: Any, request: Any) -> Any:
        with _own_errors(self._connection.address):
            return method(request, **self._settings)

    @contextmanager
    def _open(self, request: GenerationRequest, stub: InferenceServiceStub | None = None) -> Iterator[Iterator[Chunk]]:
        call = (stub or self._stub).Generate(_generate_request(request), **self._settings)
        try:
            with _own_errors(self._connection.address):
                yield map(convert.chunk_from_proto, call)
        finally:
            call.cancel()

    @contextmanager
    def _start_all(self, requests: Sequence[GenerationRequest]) -> Iterator[list[Pending]]:
        # The batch has a channel of its own on the same connection. Closing it cancels whatever is left.
        channel = self._connection.open()
        threads = ThreadPoolExecutor(_most_open(requests))
        stub = InferenceServiceStub(channel)

        def answer(request: GenerationRequest, retries: int) -> Output:
            try:
                with self._open(request, stub) as chunks:
                    return collect(chunks)
            except QueueFull as full:
                if not retries:
                    raise
                time.sleep(full.retry_seconds)
            return answer(request, retries - 1)

        try:
            yield [threads.submit(answer, request, _retries(requests)).result for request in requests]
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
            channel.close()


class AsyncClient(_BaseClient):
    """The same as `Client`, for asyncio. Make it inside the event loop that will use it."""

    _grpc = grpc.aio

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._channel.close(None)

    def stream(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        *,
        request_id: str = "",
        priority: int = 0,
        cache_salt: str = "",
        adapter: str = "",
    ) -> AsyncGenerator[Chunk]:
        return self._stream(make_request(prompt, sampling_params, request_id, priority, cache_salt, adapter))

    async def generate(
        self,
        prompts: Prompts,
        sampling_params: Params = None,
        *,
        priority: int = 0,
        cache_salt: str = "",
        adapter: Adapters = "",
    ) -> list[Output]:
        requests = make_requests(prompts, sampling_params, priority, cache_salt, adapter)
        room = asyncio.Semaphore(_most_open(requests))

        async def answer(request: GenerationRequest, retries: int) -> Output:
            try:
                return collect([chunk async for chunk in self._stream(request)])
            except QueueFull as full:
                if not retries:
                    raise
                await asyncio.sleep(full.retry_seconds)
            return await answer(request, retries - 1)

        async def take_turn(index: int) -> Output:
            with naming_prompt(index, len(requests)):
                async with room:
                    return await answer(requests[index], _retries(requests))

        tasks = [asyncio.create_task(take_turn(index)) for index in range(len(requests))]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def embed(
        self, inputs: Inputs, *, priority: int = 0, cache_salt: str = "", adapter: str = "", **params: Any
    ) -> list[list[float]]:
        parts = _embed_requests(make_embedding_request(inputs, params, priority, cache_salt, adapter))
        return [list(one.values) for part in parts for one in (await self._call(self._stub.Embed, part)).embeddings]

    async def complete(self, url: str, body: bytes) -> pb.CompleteResponse:
        """Answers a JSON body as the HTTP route `url` would, without streaming."""
        return await self._call(self._stub.Complete, pb.CompleteRequest(url=url, body=body))

    async def abort(self, request_id: str) -> None:
        await self._call(self._stub.Abort, pb.AbortRequest(request_id=request_id))

    async def tokenize(self, prompt: Prompt) -> list[int]:
        return list((await self._call(self._stub.Tokenize, convert.tokenize_request(prompt))).ids)

    async def info(self) -> pb.GetInfoResponse:
        return await self._call(self._stub.GetInfo, pb.GetInfoRequest())

    async def stats(self) -> pb.GetStatsResponse:
        return await self._call(self._stub.GetStats, pb.GetStatsRequest())

    async def update_weights(self, path: str, *, pause: bool = False, version: int | None = None) -> int:
        return (await self._call(self._stub.UpdateWeights, _update_request(path, pause, version))).weights_version

    async def load_adapter(self, name: str, path: str, *, replace: bool = False) -> None:
        await self._call(self._stub.LoadAdapter, pb.LoadAdapterRequest(name=name, path=str(path), replace=replace))

    async def unload_adapter(self, name: str) -> None:
        await self._call(self._stub.UnloadAdapter, pb.UnloadAdapterRequest(name=name))

    async def _call(self, method: Any, request: Any) -> Any:
        with _own_errors(self._connection.address):
            return await method(request, **self._settings)

    async def _stream(self, request: GenerationRequest) -> AsyncGenerator[Chunk]:
        call = self._stub.Generate(_generate_request(request), **self._settings)
        try:
            with _own_errors(self._connection.address):
                async for message in call:
                    yield convert.chunk_from_proto(message)
        finally:
            call.cancel()


def _most_open(requests: Sequence[GenerationRequest]) -> int:
    """Returns how many calls of a batch run at once: enough to fill a server's slots, and far below its queue."""
    return min(256, 1024 // max((request.params.n or 1 for request in requests), default=1))


def _retries(requests: Sequence[GenerationRequest]) -> int:
    """Returns how often to retry a full queue. A batch may be what fills it, but a single call reports it at once."""
    return 60 if len(requests) > 1 else 0


def _generate_request(request: GenerationRequest) -> pb.GenerateRequest:
    return pb.GenerateRequest(
        **convert.prompt_to_proto(request.prompt),
        sampling=pb.SamplingParams(**vars(request.params)),
        request_id=request.request_id,
        priority=request.priority,
        cache_salt=request.cache_salt,
        adapter=request.adapter,
        return_prompt_token_ids=request.returns_prompt,
    )


def _update_request(path: str, pause: bool, version: int | None) -> pb.UpdateWeightsRequest:
    checked = check_update(pause, version)
    return pb.UpdateWeightsRequest(path=str(path), pause=pause, version=checked)


def _embed_requests(request: EmbeddingRequest) -> Iterator[pb.EmbedRequest]:
    batches: list[list[Any]] = []
    size = 0
    for one in request.inputs:
        size += len(one)
        if not batches or len(batches[-1]) == EMBEDDED_INPUTS or size > EMBEDDED_SIZE:
            batches.append([])
            size = len(one)
        batches[-1].append(one)
    for batch in batches:
        yield pb.EmbedRequest(
            inputs=map(convert.prompt_to_proto, batch),
            params=asdict(request.params),
            priority=request.priority,
            cache_salt=request.cache_salt,
            adapter=request.adapter,
        )


@contextmanager
def _own_errors(address: str) -> Iterator[None]:
    """Raises a gRPC status as a `jaxserve.Error`."""
    try:
        yield
    except grpc.RpcError as error:
        code = error.code().name
        details = error.details() or ""
        trailers: Any = error.trailing_metadata() or ()
        if pushback := [value for key, value in trailers if key == convert.PUSHBACK]:
            raise QueueFull(details, retry_seconds=int(pushback[0]) / 1000) from None
        raise error_for(code, f"{address}: {brief(details)}" if code == "UNAVAILABLE" else details) from None
