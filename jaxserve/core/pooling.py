"""What a caller asks for in place of an output: an embedding of a text, or a score for a query and a document."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from jaxserve.utils import limits
from jaxserve.utils.errors import InvalidArgument, brief

# These are the names that sentence-transformers gives them.
type PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
type EmbeddingInput = str | list[int]

Truncation = Annotated[int, Meta(ge=-1, le=limits.INT32)]  # tokens; -1 is as many as the model takes


class Pooling(Struct, frozen=True):
    """Says how the engine turns a prompt's last hidden states into one vector."""

    modes: tuple[PoolingMode, ...] = ("lasttoken",)  # whose results are joined end to end
    first: int = 0  # the tokens before this one are left out
    logits: tuple[int, ...] = ()  # one or two outputs of the head, to take in place of each state

    def positions(self, length: int) -> range:
        """Returns the positions whose states are needed, in a prompt of this length."""
        if self.modes == ("lasttoken",):
            return range(length - 1, length)
        return range(self.first, self.first + 1 if self.modes == ("cls",) else length)


class EmbeddingParams(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How to embed. What is left out is as the model's folder says."""

    dimensions: Annotated[int, Meta(ge=1)] | None = None
    normalize: bool | None = None
    prompt_name: str = ""
    truncate_prompt_tokens: Truncation | None = None
    add_special_tokens: bool | None = None


class RerankParams(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    instruction: Annotated[str, Meta(max_length=limits.INSTRUCTION_CHARACTERS)] | None = None
    truncate_prompt_tokens: Truncation | None = None
    use_activation: bool = True  # whether a reranker's logit becomes a probability


@dataclass(frozen=True)
class PoolingInput:
    """A prompt that gets one vector and no output."""

    content: tuple[str] | tuple[str, str] | list[int]  # a text, a query and a document to score, or token ids
    instruction: str = ""
    keep: int | None = None  # as `truncate_prompt_tokens`
    add_special_tokens: bool = True

    @property
    def size(self) -> int:
        """How many characters or token ids it has."""
        if isinstance(self.content, list):
            return len(self.content)
        return len(self.instruction) + sum(map(len, self.content))


def read_params[T: Struct](values: Mapping[str, Any], kind: type[T]) -> T:
    try:
        return msgspec.convert(values, kind)
    except msgspec.ValidationError as error:
        raise InvalidArgument(brief(error).replace("`", "").replace("$.", "")) from None


def list_inputs(given: Any) -> list[EmbeddingInput]:
    """Tells one text or one list of token ids from a list of either. The ids themselves are checked later."""
    many = list(given) if _is_list(given) else [given]
    if many and isinstance(many[0], Integral):
        many = [many]
    inputs = [list(one) if _is_list(one) else one for one in many]
    for one in inputs:
        starts_with_ids = isinstance(one, list) and all(_is_id(item) for item in one[:1])
        if not (isinstance(one, str) or starts_with_ids):
            raise InvalidArgument("input must be a string or a list of token ids, or a list of either")
    return inputs


def _is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def _is_id(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)
