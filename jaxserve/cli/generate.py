"""`jaxserve generate` continues prompts, in this process or on a server."""

from argparse import Namespace

from jaxserve.cli.parser import given_sampling
from jaxserve.cli.terminal import connect, show, show_chunk
from jaxserve.core.params import Prompt, SamplingParams
from jaxserve.generator import TextGenerator
from jaxserve.utils.errors import InvalidArgument


def run(arguments: Namespace) -> None:
    if bool(arguments.prompts) == bool(arguments.input):
        raise InvalidArgument("give either a PROMPT or --input FILE")
    if arguments.discard_stale and arguments.output is None:
        raise InvalidArgument("--discard-stale has no effect without --output")
    params = given_sampling(arguments)
    scored = params.logprobs is not None or params.prompt_logprobs is not None
    if arguments.input or arguments.output is not None or arguments.json or scored:
        from jaxserve.cli.batch import run_batch

        run_batch(arguments)
        return
    with connect(arguments) as generator:
        for text in arguments.prompts:
            _print_text(
                generator, [{"role": "user", "content": text}] if arguments.chat else text, params, arguments.adapter
            )


def _print_text(generator: TextGenerator, prompt: Prompt, params: SamplingParams, adapter: str) -> None:
    """Streams sample 0, and prints any others after it."""
    later = [""] * (params.n or 1)
    for chunk in generator.stream(prompt, params, adapter=adapter):
        if chunk.index:
            later[chunk.index] += chunk.text
        else:
            show_chunk(chunk)
    show("\n---\n".join(later) + "\n")
