"""Presents the engines to the protocols as a single engine, which outlives any of their processes."""

import asyncio
import dataclasses
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager

from msgspec.structs import replace

from jaxserve.core.messages import EngineOutputs, Ready, Reserved, Stats, Trace, Weights
from jaxserve.core.params import Prompt, SamplingParams, check_labels
from jaxserve.engine_client.connection import EngineProcess
from jaxserve.engine_client.kv_transfer import KVTransferClient, PrefillServer, check_reserved
from jaxserve.engine_client.lanes import Lanes
from jaxserve.engine_client.queue_limit import QueueLimit
from jaxserve.engine_client.recovery import CANARY, content_key
from jaxserve.engine_client.router import Router
from jaxserve.engine_client.step_watch import StepWatch
from jaxserve.engine_client.stream import OutputStream
from jaxserve.engine_client.tokenizing import LongPromptEncoder, is_short
from jaxserve.engine_client.weight_update import WeightUpdater, resolve
from jaxserve.processing import sizes
from jaxserve.processing.input_processor import InputProcessor, ProcessedRequest
from jaxserve.processing.memory_budget import budget_bytes, current_account
from jaxserve.processing.output_processor import OutputProcessor, RequestState, start_cost
from jaxserve.processing.served_model import ServedModel
from jaxserve.processing.stats import CallRecord, IterationStats
from jaxserve.processing.tenants import Tenants
from jaxserve.text.tokenizer import DEFAULT_ENCODING, Encoding
from jaxserve.utils import limits
from jaxserve.utils.errors import Error

logger = logging.getLogger(__name__)

BARRED_SECONDS = 3600
KILLS_ENGINES = (
    "the engine died three times at one place in this request, the last time running it alone; do not send it again"
)
ONE_TOKEN = SamplingParams(max_tokens=1, temperature=0, repetition_penalty=1)  # which a prefill throws away

type ReserveReply = Callable[[ProcessedRequest], Awaitable[None]]


class EngineClient:
    def __init__(self, model: ServedModel, ready: Ready, prefill_servers: Sequence[PrefillServer]) -> None:
        start = model.start
        self.model = model
        self.ready = ready
        self.replicas = start.options.data_parallel_size
        self.slots = self.replicas * ready.shapes.slots
        self._router = Router(self.replicas, ready.shapes, model.adapters.contents)
        model.adapters.on_drop = self._router.drop_unused_adapters
        self._reading_adapter = asyncio.Lock()
        self._kv_transfer = KVTransferClient(self._router, prefill_servers, start, ready.shapes)
        self.handoff_outcomes: Mapping[str, int] = self._kv_transfer.outcomes
        self._weight_updater = WeightUpdater(model, self._router, self._kv_transfer)
        self._lanes = Lanes()
        self._input_processor = InputProcessor(model, ready.shapes, ready.spec)
        self._long_prompts = LongPromptEncoder(self._input_processor, model, ready.shapes, self._lanes)
        most_unread = budget_bytes(start.options) // limits.REQUEST_SHARES
        self._output_processor = OutputProcessor(self._kv_transfer.send, model.tokenizer, self.slots, most_unread)
        self._streams: dict[RequestState, OutputStream] = {}
        self._watches: set[StepWatch] = set()
        self._tenants = Tenants(start.options)
        self._queue_limit = QueueLimit(start.options.max_waiting, self._tenants, self._output_processor)
        self._barred: dict[bytes, float] = {}  # the content keys of requests that kill engines, and until when
        self._closed: str | None = None

    # For the protocols

    @asynccontextmanager
    async def generate(
        self,
        prompts: Sequence[Prompt],
        params: SamplingParams,
        record: CallRecord,
        *,
        priority: int = 0,
        cache_salt: str = "",
        adapter: str = "",
        encoding: Encoding = DEFAULT_ENCODING,
        reserve_reply: ReserveReply | None = None,
        clip_max_tokens: bool = False,
    ) -> AsyncIterator[OutputStream]:
        """Runs the prompts of one call, all or none, and gives their chunks. Leaving the block frees them.

        `reserve_reply` gets each request before any is submitted, and raises if the protocol's reply could not fit.
        With `clip_max_tokens`, a `max_tokens` past the context is no error, and the output ends where the context does.
        """
        with self.model.adapters.hold(digest := self.model.adapters.digest_of(adapter)):
            requests = await self._prepare(
                prompts, params, record, priority, cache_salt, digest, encoding, reserve_reply, clip_max_tokens
            )
            requests[0] = self._with_deadlines(requests[0], record)  # the call stands or falls with it
            with self._open(requests, record) as stream:
                yield stream

    @asynccontextmanager
    async def prefill(
        self,
        ids: list[int],
        record: CallRecord,
        priority: int,
        salt: str,
        first_page: int,
        identity: Mapping[str, str],
        adapter: str,
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        """Computes a prompt for a decode server that has this `identity`, and gives its KV from `first_page` on."""
        with ExitStack() as held:
            held.enter_context(self.model.adapters.hold(adapter))
            # A draft head's last KV is made from the token that is sampled, so that must be the prompt's own.
            draft = self.model.start.draft
            forced = ids[-1:] if draft and draft.spec.draft_head else None
            params = dataclasses.replace(ONE_TOKEN, allowed_token_ids=forced)
            (request,) = await self._prepare([ids[:-1]], params, record, priority, salt, adapter)
            buffers = self._router.choose(request.spec).transfer_buffers
            buffer = held.enter_context(buffers.reserve(replace(request.spec, prompt=ids), first_page))
            with self._count_as_waiting(record.tenant):
                reserved = await buffer.read(Reserved)
            check_reserved(reserved, identity)
            with self._open([request._replace(spec=replace(request.spec, transfer=buffer.id))], record):
                yield buffer.read_chunks(reserved.chunks)

    def abort(self, tenant: str, request_id: str) -> None:
        self._wake(self._output_processor.abort(tenant, request_id))

    async def tokenize(self, prompt: Prompt, tenant: str, encoding: Encoding = DEFAULT_ENCODING) -> list[int]:
        """Returns the prompt's ids. A long prompt leaves the event loop, and counts in its tenant's queue meanwhile."""
        if is_short(prompt):
            return self._input_processor.encode(prompt, encoding)
        with self._count_as_waiting(tenant):
            return await self._long_prompts.encode(prompt, encoding)

    async def run_in_thread[T](self, size: int, work: Callable[[], T]) -> T:
        """Runs brief work that needs `size` bytes off the event loop, in turn with prompts that are being tokenized."""
        return await self._lanes.in_thread(size, work)

    async def update_weights(self, path: str, *, pause: bool = False, version: int | None = None) -> int:
        return await self._weight_updater.load(path, pause, version)

    async def load_adapter(self, name: str, path: str, *, replacing: bool) -> None:
        location = resolve(path, self.model.start.options.allow_weight_updates)
        async with self._reading_adapter:  # one at a time, since reading one takes several times its size
            adapter = await asyncio.to_thread(self.model.adapters.read, name, location)
        self.model.adapters.add(name, path, adapter, replacing=replacing)
        logger.info("Loaded an adapter", extra={"fields": {"name": name, "path": location}})

    def unload_adapter(self, name: str) -> None:
        resolve(".", self.model.start.options.allow_weight_updates)
        self.model.adapters.remove(name)
        logger.info("Unloaded an adapter", extra={"fields": {"name": name}})

    async def set_profiling(self, on: bool) -> None:
        if failure := await self._router.control(Trace(on)):
            raise Error(failure)

    @contextmanager
    def watch_steps(self) -> Iterator[StepWatch]:
        self._check_open()
        self._watches.add(watch := StepWatch())
        try:
            yield watch
        finally:
            self._watches.remove(watch)

    def stats(self) -> Stats:
        """Returns the engines' last figures, with the requests that they have not seen yet counted as waiting."""
        stats = self._router.stats()
        unseen = self._queue_limit.preparing.total()
        return replace(stats, waiting=max(self._output_processor.unfinished - stats.running, 0) + unseen)

    def samples_by_tenant(self) -> tuple[Mapping[str, int], Mapping[str, int]]:
        """Returns how many live samples have had a first token, and how many have not."""
        unstarted = self._output_processor.unstarted_by_tenant
        return self._output_processor.unfinished_by_tenant - unstarted, unstarted

    @property
    def fingerprint(self) -> str:
        return self.model.fingerprint(self.ready.identity)

    @property
    def weights_version(self) -> int:
        return self._weight_updater.version

    def adapter_fingerprints(self) -> dict[str, str]:
        return {name: self.model.fingerprint(self.ready.identity, name) for name in self.model.adapters.names}

    @property
    def busy(self) -> bool:
        return self._router.busy or self._kv_transfer.busy

    @property
    def replicas_up(self) -> int:
        return sum(replica.up for replica in self._router.replicas)

    async def _prepare(
        self,
        prompts: Sequence[Prompt],
        params: SamplingParams,
        record: CallRecord,
        priority: int,
        cache_salt: str,
        adapter: str,
        encoding: Encoding = DEFAULT_ENCODING,
        reserve_reply: ReserveReply | None = None,
        clip_max_tokens: bool = False,
    ) -> list[ProcessedRequest]:
        """Processes each prompt and reserves its memory, and then waits for any update of the weights to end."""
        check_labels(record.request_id, priority, cache_salt)
        tenant = record.tenant
        standing = {"weight": self._tenants.weight(tenant), "privileged": self._tenants.privileged(tenant)}
        requests: list[ProcessedRequest] = []
        for prompt in prompts:
            if requests:
                await asyncio.sleep(0)  # a short prompt is tokenized on the event loop, and there may be thousands
            self._check_room(tenant)
            ids = await self.tokenize(prompt, tenant, encoding)
            fitted = self._input_processor.clip_max_tokens(params, len(ids)) if clip_max_tokens else params
            request = self._input_processor.process(prompt, fitted, priority, cache_salt, tenant, ids)
            request = request._replace(spec=replace(request.spec, adapter=adapter, **standing))
            if request.check_grammar:
                with self._count_as_waiting(tenant), request.check_grammar() as result:
                    request = request.with_grammar(await asyncio.wrap_future(result))
            current_account().reserve(sizes.of_request(request))
            if self._barred and self._barred.get(content_key(request.spec), 0) > time.monotonic():
                raise Error(KILLS_ENGINES)
            if reserve_reply:
                await reserve_reply(request)
            requests.append(request)
        record.first_prompt = prompts[0]
        record.submitted_at = time.monotonic()
        with self._queue_limit.count(tenant):
            await self._weight_updater.wait_for_turn()
        return requests

    def _with_deadlines(self, request: ProcessedRequest, record: CallRecord) -> ProcessedRequest:
        target = self.model.start.options.target_ttft_ms
        first_token_by = target and record.arrived_at + target / 1000
        spec = replace(request.spec, first_token_by=first_token_by, last_token_by=record.deadline)
        return request._replace(spec=spec)

    @contextmanager
    def _open(self, requests: Sequence[ProcessedRequest], record: CallRecord) -> Iterator[OutputStream]:
        self._check_room(record.tenant)  # others may have come while these were prepared
        stream = OutputStream(current_account())
        record.weights_version = self.weights_version  # for a call that is aborted before any output
        with ExitStack() as stack:
            cost = 0
            for request in requests:
                state = self._output_processor.open(request, record, earlier_cost=cost)
                stack.callback(self._output_processor.close, state)
                stack.callback(self._streams.pop, state)
                self._streams[state] = stream
                stream.add(state)
                cost += start_cost(request, request.samples)
            yield stream

    def _wake(self, updated: Iterable[RequestState]) -> None:
        for state in updated:
            self._streams[state].wake(state)

    @contextmanager
    def _count_as_waiting(self, tenant: str) -> Iterator[None]:
        self._check_room(tenant)
        with self._queue_limit.count(tenant):
            yield

    def _check_open(self) -> None:
        if self._closed:
            raise Error(self._closed, "UNAVAILABLE")

    def _check_room(self, tenant: str) -> None:
        self._check_open()
        self._queue_limit.check(tenant)

    # For the supervisor, which names a replica by its index

    async def current_weights(self) -> Weights:
        return await self._weight_updater.current_weights()

    def attach(self, replica: int, process: EngineProcess) -> None:
        self._router.attach(self._router.replicas[replica], process)

    def has_work(self, replica: int) -> bool:
        return self._router.replicas[replica].has_work

    def deliver(self, replica: int, outputs: EngineOutputs) -> IterationStats:
        """Passes one step's outputs on to their streams, and returns what was measured of them."""
        if outputs.identity is not None:
            self.ready = replace(self.ready, identity=outputs.identity)
        self._kv_transfer.receive(outputs.outputs)
        updated, iteration = self._output_processor.deliver(
            self._router.receive(self._router.replicas[replica], outputs)
        )
        self._wake(updated)
        if outputs.step and replica == 0:  # the steps of several would make no timeline
            for watch in self._watches:
                watch.add(outputs.step)
        return iteration

    def detach(self, replica: int) -> bool:
        """Has the streams of a lost engine move or wait. Returns whether a request, which fails, explains the loss."""
        culprit = self._router.detach(self._router.replicas[replica])
        self._output_processor.deliver(EngineOutputs([], self._router.stats()))
        if culprit is None:
            return False
        now = time.monotonic()
        self._barred = {key: until for key, until in self._barred.items() if until > now}
        self._barred[culprit.key] = now + BARRED_SECONDS
        self._wake(failed := self._output_processor.fail(Error(KILLS_ENGINES), culprit.ids))
        if culprit.key != content_key(CANARY):
            request_ids = list({state.record.request_id for state in failed})
            logger.error("A request keeps killing the engine", extra={"fields": {"request_ids": request_ids}})
        return culprit.explains_losses

    def close(self, reason: str) -> None:
        """Ends every stream, and refuses new ones."""
        self._closed = reason
        self._long_prompts.close()
        for replica in self._router.replicas:
            replica.abandon_waits()
        self._wake(self._output_processor.fail(Error(reason, "UNAVAILABLE")))
        for watch in self._watches:
            watch.fail(Error(reason, "UNAVAILABLE"))
