"""The ways in which a model can be spread over devices."""

import math
from dataclasses import replace
from typing import NamedTuple

from jaxserve.config.model import ModelSpec
from jaxserve.config.options import Options
from jaxserve.utils.errors import InvalidArgument

EXPERT_UNIT = {"gpu": 64}  # the grouped matmul needs a device's share of an expert to be a multiple of this, or pads it


class Split(NamedTuple):
    tensor: int = 1
    context: int = 1

    @property
    def devices(self) -> int:
        return self.tensor * self.context

    def __str__(self) -> str:
        context = f" --context-parallel-size {self.context}" if self.context > 1 else ""
        return f"--tensor-parallel-size {self.tensor}{context}"


def _divided(spec: ModelSpec, whole_experts: bool | None) -> dict[str, int]:
    """Returns the sizes that the devices must divide, besides the heads', under the names that an error uses."""
    sizes = {"an MLP of {}": spec.mlp_size} if not all(kind.sparse for kind in spec.kinds) else {}
    if spec.experts:
        sizes |= {"{} experts": spec.experts.count} if whole_experts else {"experts of {}": spec.experts.size}
        sizes["a shared expert of {}"] = spec.experts.shared_size
    if spec.draft_head:
        sizes["a hidden size of {}"] = spec.hidden_size
    if spec.delta:
        sizes["{} linear key heads"] = spec.delta.key_heads
    return {name.format(size): size for name, size in sizes.items() if size}


def tensor_sizes(spec: ModelSpec, whole_experts: bool | None = False) -> list[int]:
    most = math.gcd(spec.heads, *_divided(spec, whole_experts).values())
    counts = _kv_heads(spec)
    return [size for size in divisors(most) if all(count % size == 0 or size % count == 0 for count in counts)]


def _kv_heads(spec: ModelSpec) -> list[int]:
    """Returns each number of KV heads that some layer has."""
    return sorted({kind.kv_heads for kind in spec.paged_kinds})


def check_split(spec: ModelSpec, options: Options) -> None:
    """Refuses a split that would work on no machine."""
    if options.expert_parallel and not spec.experts:
        raise InvalidArgument(f"--enable-expert-parallel needs experts, and this {spec.family} model has none")
    size = options.tensor_parallel_size or 1
    sizes = tensor_sizes(spec, options.expert_parallel)
    if size not in sizes:
        kv_heads = " or ".join(map(str, _kv_heads(spec)))
        raise InvalidArgument(
            f"--tensor-parallel-size {size} cannot split {spec.heads} heads, {kv_heads} KV heads and "
            f"{' and '.join(_divided(spec, options.expert_parallel))}; use one of {_listed(sizes)}"
        )
    if options.page_size and options.page_size % (size := options.context_parallel_size or 1):
        raise InvalidArgument(
            f"--context-parallel-size {size} cannot divide a --page-size of {options.page_size}; use one of "
            f"{_listed(divisors(options.page_size))}, or leave the page size out"
        )


def choose_split(spec: ModelSpec, options: Options, devices: int, *, all_of_them: bool = False) -> Split:
    """Picks the widest tensor parallelism by default. If `all_of_them` must work, context parallelism has the rest."""
    check_split(spec, options)
    tensor, context = options.tensor_parallel_size, options.context_parallel_size
    fitting = [
        Split(one, other)
        for one in tensor_sizes(spec, options.expert_parallel)
        for other in range(devices // one, 0, -1)
        if (one * other == devices or not all_of_them) and (options.page_size or other) % other == 0
    ]
    for split in reversed(fitting):
        if tensor in (None, split.tensor) and context in (None, split.context):
            return split
    asked = Split(tensor or 1, context or 1)
    problem = f"{asked} takes {asked.devices} devices, and JAX sees {devices}" + all_of_them * ", which must all work"
    widest = [str(split) for split in fitting if split.devices + split.tensor > devices]
    raise InvalidArgument(f"{problem}; use {', or '.join(widest) or 'another --page-size'}")


def with_split(options: Options, spec: ModelSpec, split: Split, platform: str) -> Options:
    """Fills in the options that say how the model is spread. By default, experts stay whole if slices would be slow."""
    options = replace(options, tensor_parallel_size=split.tensor, context_parallel_size=split.context)
    if options.expert_parallel is None and spec.experts and spec.experts.count % split.tensor == 0:
        unit = EXPERT_UNIT.get(platform, 1)
        if spec.experts.size % unit == 0 and spec.experts.size // split.tensor % unit:
            return replace(options, expert_parallel=True)
    return options


def divisors(number: int) -> list[int]:
    small = [size for size in range(1, math.isqrt(number) + 1) if number % size == 0]
    return sorted({*small, *(number // size for size in small)})


def _listed(sizes: list[int]) -> str:
    return ", ".join(map(str, sizes))
