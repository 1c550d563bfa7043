"""Keeps the adapters that a server has by name, and gives each engine those that its requests need.

Past the front, an adapter is known only by a digest of its content. So a name may be unloaded, or loaded again with
other weights, while open requests finish on what they began with.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import msgspec

from jaxserve.config.matrices import LoraLimits
from jaxserve.config.options import DEFAULT_LORA_RANK, MOST_LORA_RANK, Options
from jaxserve.core.messages import AdapterChange, Command, DropAdapter, RequestSpec, Start
from jaxserve.families.adapters import lora_limits, stored_names
from jaxserve.hub.adapters import LoadedAdapter, read_adapter
from jaxserve.hub.repository import Repository
from jaxserve.utils import limits
from jaxserve.utils.checks import check_text
from jaxserve.utils.errors import Error, InvalidArgument, brief

NO_ADAPTERS = "this engine has no room for adapters; start it with --enable-lora or --lora-modules"


class Registered(NamedTuple):
    digest: str
    path: str  # as it was given


class AdapterRegistry:
    """Only `read` may be called from another thread than the registry's own."""

    def __init__(self, model_name: str, start: Start) -> None:
        self.names: dict[str, Registered] = {}
        self.contents: dict[str, LoadedAdapter] = {}  # by digest, for as long as a name or a request holds one
        self.base_weights = start.weights  # each update replaces them, and one of arrays leaves no files to read
        self.on_drop: Callable[[], None] | None = None  # called when an entry leaves `contents`
        self._model_name = model_name
        self._start = start
        self._limits = lora_limits(start.options, start.spec)
        self._holders = Counter[str]()

    def read(self, name: str, location: str, room: LoraLimits | None = None) -> LoadedAdapter:
        """Reads an adapter's files, and raises an error that names it if it does not fit."""
        if not (room := room or self._limits):
            raise Error(NO_ADAPTERS, "FAILED_PRECONDITION")
        if not 0 < len(check_text("an adapter's name", name)) <= limits.LABEL_CHARACTERS or not name.isprintable():
            raise InvalidArgument(f"an adapter's name must be 1 to {limits.LABEL_CHARACTERS} printable characters")
        if name == self._model_name:
            raise InvalidArgument(f"{name!r} is the model's own name; give the adapter another")
        start = self._start
        try:
            adapter = Repository(location, None, start.options.download_dir).adapter()
            return read_adapter(adapter, start.spec, self.base_weights, room)
        except InvalidArgument as error:
            raise InvalidArgument(f"cannot serve the adapter {name!r}: {error}") from None

    def add(self, name: str, path: str, adapter: LoadedAdapter, *, replacing: bool = False) -> None:
        before = self.names.get(name)
        if before and before.digest != adapter.digest and not replacing:
            remedy = "unload it first, or ask to replace it (load_inplace over HTTP)"
            raise Error(f"the adapter {name!r} is loaded already, with other weights; {remedy}", "ALREADY_EXISTS")
        if not before and len(self.names) >= limits.ADAPTERS:
            raise Error(f"there are {limits.ADAPTERS} adapters, which is the limit; unload one", "FAILED_PRECONDITION")
        self.contents.setdefault(adapter.digest, adapter)
        self._holders[adapter.digest] += 1
        self.names[name] = Registered(adapter.digest, path)
        if before:
            self.release(before.digest)

    def remove(self, name: str) -> None:
        self.release(self.find(name).digest)
        del self.names[name]

    def find(self, name: str) -> Registered:
        if name not in self.names:
            known = f"it has {brief(', '.join(self.names), 200)}" if self.names else "load one with --lora-modules"
            raise InvalidArgument(f"this engine has no adapter {brief(name, 80)!r}; {known}", "NOT_FOUND")
        return self.names[name]

    def digest_of(self, name: str) -> str:
        """Returns "" for the base, which goes by no name or by the model's own."""
        return "" if name in ("", self._model_name) else self.find(name).digest

    def acquire(self, digest: str) -> None:
        if digest and digest not in self.contents:
            raise InvalidArgument("this server has no adapter with those weights; load it here too", "NOT_FOUND")
        self._holders[digest] += 1

    def release(self, digest: str) -> None:
        self._holders[digest] -= 1
        if not self._holders[digest]:
            del self._holders[digest]
            if self.contents.pop(digest, None) and self.on_drop:
                self.on_drop()

    @contextmanager
    def hold(self, digest: str) -> Iterator[None]:
        """Keeps the adapter's content until the block ends, whatever becomes of its name."""
        self.acquire(digest)
        try:
            yield
        finally:
            self.release(digest)


def open_adapters(model_name: str, start: Start, *, fixed: bool) -> tuple[AdapterRegistry, Start]:
    """Reads those of `--lora-modules`. Returns them, and `start` with the room that the engine must have.

    If they are `fixed`, no other will ever be loaded, so the engine gets no more room than these need.
    """
    options = start.options
    reader = AdapterRegistry(model_name, start)
    room = lora_limits(replace(options, max_lora_rank=options.max_lora_rank or MOST_LORA_RANK), start.spec)
    loaded = {name: reader.read(name, path, room) for name, path in options.lora_modules}
    if loaded:
        start = msgspec.structs.replace(start, options=_with_room_for(loaded, start, fixed=fixed))
    registry = AdapterRegistry(model_name, start)
    for name, path in options.lora_modules:
        registry.add(name, path, loaded[name])
    return registry, start


def _with_room_for(loaded: Mapping[str, LoadedAdapter], start: Start, *, fixed: bool) -> Options:
    options = start.options
    matrices = [matrix for adapter in loaded.values() for matrix in adapter.matrices]
    rank = max(matrix.rank for matrix in matrices)
    if not fixed:
        return replace(options, max_lora_rank=options.max_lora_rank or max(rank, DEFAULT_LORA_RANK))
    names = stored_names(start.spec)
    return replace(
        options,
        max_loras=min(options.adapter_slots, len({adapter.digest for adapter in loaded.values()})),
        max_lora_rank=rank,
        lora_target_modules=tuple(sorted({names[matrix.name.module][0] for matrix in matrices})),
    )


class AdapterFeed:
    """Passes commands on to one engine, with an adapter's matrices ahead of the first request that needs them."""

    def __init__(self, send: Callable[[Command | AdapterChange], None], contents: Mapping[str, LoadedAdapter]) -> None:
        self._send = send
        self._contents = contents
        self._sent: set[str] = set()

    def send(self, command: Command) -> None:
        if isinstance(command, RequestSpec) and command.adapter and command.adapter not in self._sent:
            if adapter := self._contents.get(command.adapter):
                self._sent.add(adapter.digest)
                for matrix in adapter.matrices:
                    self._send(matrix)
            else:  # a sample in quarantine runs on after its call has ended, and nobody reads its output
                command = msgspec.structs.replace(command, adapter="")
        self._send(command)

    def drop_unused(self) -> None:
        for digest in self._sent - self._contents.keys():
            self._sent.remove(digest)
            self._send(DropAdapter(digest))
