"""Implements `stream`, `generate` and `embed` for `LLM` and `Client`, which differ only in how they start requests."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from numbers import Integral
from typing import Any, NamedTuple, Self

from jaxserve.core.outputs import Chunk, Output
from jaxserve.core.params import Prompt, SamplingParams, check_labels
from jaxserve.core.pooling import EmbeddingInput, EmbeddingParams, list_inputs, read_params
from jaxserve.utils.errors import Error, InvalidArgument, error_for
from jaxserve.utils.logs import progress as with_progress

type Prompts = Prompt | Sequence[Prompt]
type Params = SamplingParams | Sequence[SamplingParams] | None
type Adapters = str | Sequence[str]  # one name for all prompts, or one for each; "" is the base
type Inputs = str | Iterable[int] | Iterable[str | Iterable[int]]
type Pending = Callable[[], Output]  # waits for the answer to a request that has started


class GenerationRequest(NamedTuple):
    """One prompt and its settings, as a caller of the Python API gave them."""

    prompt: Prompt
    params: SamplingParams
    request_id: str = ""
    priority: int = 0
    cache_salt: str = ""
    adapter: str = ""
    returns_prompt: bool = False  # whether its first chunk has the prompt's ids


class EmbeddingRequest(NamedTuple):
    inputs: list[EmbeddingInput]
    params: EmbeddingParams
    priority: int
    cache_salt: str
    adapter: str


def make_embedding_request(
    inputs: Inputs, params: Mapping[str, Any], priority: int, cache_salt: str, adapter: str
) -> EmbeddingRequest:
    check_labels("", priority, cache_salt, adapter)
    return EmbeddingRequest(list_inputs(inputs), read_params(params, EmbeddingParams), priority, cache_salt, adapter)


def make_request(
    prompt: Prompt, params: object, request_id: str, priority: int, cache_salt: str, adapter: str
) -> GenerationRequest:
    if not isinstance(params, SamplingParams | None):
        raise InvalidArgument(f"sampling values must be a SamplingParams, not {type(params).__name__}")
    check_labels(request_id, priority, cache_salt, adapter)
    return GenerationRequest(prompt, params or SamplingParams(), request_id, priority, cache_salt, adapter)


def make_requests(
    prompts: Prompts, params: Params, priority: int, cache_salt: str, adapter: Adapters
) -> list[GenerationRequest]:
    many: list[Any] = list(prompts) if isinstance(prompts, Iterable) and not isinstance(prompts, str) else [prompts]
    if (many and isinstance(many[0], Integral | Mapping)) or isinstance(prompts, Mapping):
        many = [prompts if isinstance(prompts, Mapping) else many]  # these are the parts of a single prompt
    each = list(params) if isinstance(params, Sequence) else [params] * len(many)
    if len(each) != len(many):
        raise InvalidArgument(
            f"there are {len(many)} prompts and {len(each)} SamplingParams; give one, or one a prompt"
        )
    names: list[Any] = list(adapter) if isinstance(adapter, list | tuple) else [adapter] * len(many)
    if len(names) != len(many):
        raise InvalidArgument(f"there are {len(many)} prompts and {len(names)} adapters; give one, or one a prompt")
    entries = zip(many, each, names, strict=True)
    requests = (make_request(prompt, one, "", priority, cache_salt, name) for prompt, one, name in entries)
    return [request._replace(returns_prompt=True) for request in requests]


@contextmanager
def naming_prompt(index: int, total: int) -> Iterator[None]:
    """Has an error in the block say which of several prompts it is about."""
    try:
        yield
    except Error as error:
        raise (error_for(error.code, f"prompts[{index}]: {error}") if total > 1 else error) from None


class TextGenerator(ABC):
    @abstractmethod
    def _open(self, request: GenerationRequest) -> AbstractContextManager[Iterator[Chunk]]:
        """Starts the request when the block is entered, and frees it when the block is left."""

    @abstractmethod
    def _start_all(self, requests: Sequence[GenerationRequest]) -> AbstractContextManager[list[Pending]]:
        """Starts the requests together when the block is entered, and frees them when the block is left."""

    @abstractmethod
    def _embed(self, request: EmbeddingRequest) -> list[list[float]]: ...

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def stream(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        *,
        request_id: str = "",
        priority: int = 0,
        cache_salt: str = "",
        adapter: str = "",
    ) -> Generator[Chunk]:
        """Yields the answer to a string, a list of token ids or a list of chat messages. Leaving early cancels it."""
        with self._open(make_request(prompt, sampling_params, request_id, priority, cache_salt, adapter)) as chunks:
            yield from chunks

    def generate(
        self,
        prompts: Prompts,
        sampling_params: Params = None,
        *,
        priority: int = 0,
        cache_salt: str = "",
        adapter: Adapters = "",
        progress: bool = True,
    ) -> list[Output]:
        """Answers prompts together, in order. `sampling_params` and `adapter` are one for all, or one a prompt."""
        requests = make_requests(prompts, sampling_params, priority, cache_salt, adapter)
        outputs = []
        with self._start_all(requests) as started:  # the first error leaves the block, which cancels the others
            for index, wait in enumerate(with_progress(started, "Generating") if progress else started):
                with naming_prompt(index, len(requests)):
                    outputs.append(wait())
        return outputs

    def embed(
        self, inputs: Inputs, *, priority: int = 0, cache_salt: str = "", adapter: str = "", **params: Any
    ) -> list[list[float]]:
        """Returns a vector for each input, in order. An input is a string or a list of token ids.

        The other keywords are `dimensions`, `normalize`, `prompt_name`, `truncate_prompt_tokens` and
        `add_special_tokens`.
        """
        return self._embed(make_embedding_request(inputs, params, priority, cache_salt, adapter))
