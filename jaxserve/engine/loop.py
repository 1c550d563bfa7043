"""The step loop: it plans a step, runs it on the executor, and commits its results."""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from msgspec.structs import replace

from jaxserve.config.options import Options
from jaxserve.core.messages import (
    AdapterChange,
    AdapterMatrix,
    Cancel,
    Command,
    ControlCall,
    Delivery,
    DropAdapter,
    EngineOutput,
    EngineOutputs,
    Ready,
    RequestSpec,
    Reserve,
    Trace,
    Update,
)
from jaxserve.core.plan import Executor, Plan, Profiler, Result, WeightManager
from jaxserve.core.step_stats import Step
from jaxserve.engine.grammar_masks import GrammarMasks
from jaxserve.engine.kv_transfer import KVTransferWorker
from jaxserve.engine.token_rules import TokenRules
from jaxserve.scheduler.scheduler import Scheduler
from jaxserve.utils.errors import Error

POLL_SECONDS = 0.002  # while a grammar compiles

type Sampled = tuple[Plan, Callable[[], list[Result]]]


class Engine:
    """Takes commands through `handle`, and advances every request through `step`."""

    def __init__(
        self,
        executor: Executor,
        ready: Ready,
        options: Options,
        clock: Callable[[], float] = time.monotonic,
        profiler: Profiler | None = None,
        weight_manager: WeightManager | None = None,
        grammars: GrammarMasks | None = None,
        scheduler: Scheduler | None = None,
    ) -> None:
        self.ready = ready
        self._weight_manager = weight_manager
        self._grammars = grammars or GrammarMasks()
        self._rules = TokenRules(self._grammars.words, self._grammars.spell)
        self.scheduler = scheduler or Scheduler(ready.shapes, options)
        self._transfer_worker = KVTransferWorker(self.scheduler, executor)
        self._clock = clock
        self._executor = executor
        self._overlap = options.async_scheduling
        self._forwarded: tuple[Plan, Any] | None = None  # the step that has yet to sample, and its activations
        self.stage = profiler.stage if profiler else nullcontext
        self._profiler = profiler
        self._control_replies: list[str] = []
        self._unreported: list[EngineOutput] = []  # refusals, and the outputs of a step that `forget_kv` ended
        self.weights_version = 0

    @property
    def weight_manager(self) -> WeightManager:
        if self._weight_manager is None:
            raise Error("this engine has no weights")
        return self._weight_manager

    @property
    def identity(self) -> dict[str, str]:
        return self._executor.identity()

    @property
    def idle(self) -> bool:
        return self.scheduler.idle and not (self._grammars.compiling or self._unreported)

    @property
    def pause(self) -> float:
        """The seconds until a step is worth taking, unless a command comes first. It is infinite with no requests."""
        return min(max(self.scheduler.due - self._clock(), 0), POLL_SECONDS if self._grammars.compiling else math.inf)

    def handle(self, command: Command | AdapterChange | ControlCall | Delivery) -> None:
        match command:
            case RequestSpec() if command.sampling.grammar:
                self._grammars.compile(command)
            case RequestSpec():
                self._submit(command)
            case Reserve():
                self.scheduler.reserve(command, self._clock())
            case Cancel(id):
                self._finish(id)
            case AdapterMatrix() | DropAdapter():
                self.weight_manager.change_adapters(command)
            case Trace(on):
                failure = self._profiler.trace(on) if self._profiler else "this engine has no profiler"
                self._control_replies.append(failure)
            case Update():
                self._control_replies.append(self._update(command))
            case _:
                self._transfer_worker.handle(command)

    def _submit(self, spec: RequestSpec) -> None:
        if retry_seconds := self.scheduler.submit(spec, self._clock()):
            self._grammars.forget(spec.id)
            self._unreported.append(EngineOutput(spec.id, ending="refused", retry_seconds=retry_seconds))
        else:
            self._rules.add(spec)

    def _finish(self, id: int) -> None:
        self.scheduler.finish(id)
        self._grammars.forget(id)
        self._rules.forget(id)

    def _update(self, update: Update) -> str:
        try:
            load = self.weight_manager.prepare_update(update.weights)
        except Error as error:
            return str(error)
        self.replace_weights(load, update.weights.version)
        return ""

    def replace_weights(self, load: Callable[[], None], version: int) -> None:
        """Runs what `prepare_update` returned. Open requests keep their tokens, and go on with the new weights."""
        self.forget_kv()
        load()
        self.weights_version = version

    def forget_kv(self) -> None:
        """Ends the step in flight, and then gives up all KV. Open requests compute theirs again at the next step."""
        outputs, _ = self._conclude(self._sample())
        self._unreported += outputs
        self.scheduler.forget_kv()

    def step(self) -> EngineOutputs:
        """Starts step N+1, then waits for step N. Without overlap, it waits for N+1 itself.

        N+1 samples in the next call, once N's tokens are on their way and while its layers still run.
        """
        sampled = self._sample()  # always None without overlap
        with self.stage("plan"):
            for spec in self._grammars.take_compiled():
                self._submit(spec)
            plan = self.scheduler.plan(self._clock())
        if plan.rows:
            with self.stage("dispatch layers"):
                self._forwarded = plan, self._executor.forward(plan)
        if not self._overlap:
            sampled = self._sample()
        transfer_messages = self._transfer_worker.collect()  # before the commit, or it would wait a step
        outputs, step = self._conclude(sampled)
        stats = replace(self.scheduler.stats(), compilations_after_warmup=self._executor.compilations_after_warmup)
        control_replies, self._control_replies = self._control_replies, []
        earlier, self._unreported = self._unreported, []
        return EngineOutputs(earlier + outputs, stats, step, control_replies, transfer_messages)

    def _conclude(self, sampled: Sampled | None) -> tuple[list[EngineOutput], Step | None]:
        """Ends the requests whose grammars have failed, and commits the sampled step, if there is one."""
        failures, self._grammars.failures = self._grammars.failures, []
        for failure in failures:  # before the commit, since their rows had no masks
            self._finish(failure.id)
        outputs, step = self._commit(*sampled) if sampled else ([], None)
        return failures + [replace(output, weights_version=self.weights_version) for output in outputs], step

    def _sample(self) -> Sampled | None:
        """Has the forwarded step sample. The step before it is committed by now, so the masks are exact."""
        if self._forwarded is None:
            return None
        plan, activations = self._forwarded
        self._forwarded = None
        with self.stage("build masks"):
            count = self.ready.shapes.max_sampled_tokens
            masks = self._rules.narrow(plan.rows, self._grammars.masks(plan.rows, count), count)
        with self.stage("dispatch sampling"):
            return plan, self._executor.sample(plan, activations, masks)

    def _commit(self, plan: Plan, wait: Callable[[], list[Result]]) -> tuple[list[EngineOutput], Step]:
        with self.stage("wait for results"):
            results = wait()
        with self.stage("commit"):
            outputs, step = self.scheduler.commit(results, self._clock())
            self._grammars.advance(plan.rows, results)
            outputs = self._rules.advance(plan.rows, results, outputs)
            for output in outputs:
                if output.ending:
                    self._finish(output.id)
            return outputs, step
