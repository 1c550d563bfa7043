"""`jaxserve chat` holds a conversation in the terminal."""

import sys
from argparse import Namespace
from contextlib import closing, suppress

from jaxserve.cli.parser import given_sampling
from jaxserve.cli.terminal import connect, show_chunk
from jaxserve.core.params import SamplingParams
from jaxserve.generator import TextGenerator
from jaxserve.utils.errors import InvalidArgument

HELP = "/clear forgets the conversation, Ctrl-C cuts an answer short, and /exit or Ctrl-D leaves."


def run(arguments: Namespace) -> None:
    params = given_sampling(arguments)
    opening = [{"role": "system", "content": arguments.system}] if arguments.system else []
    interactive = sys.stdin.isatty()
    with connect(arguments) as generator, suppress(EOFError):
        if interactive:
            with suppress(ImportError):
                import readline  # noqa: F401 - gives `input` line editing and history
            print(HELP, file=sys.stderr)
        messages = opening
        while (line := input("> " if interactive else "").strip()) not in ("/exit", "/quit"):
            if line == "/clear":
                messages = opening
            elif line:
                asked = [*messages, {"role": "user", "content": line}]
                try:
                    answer = _answer(generator, asked, params, arguments.adapter)
                    messages = [*asked, {"role": "assistant", "content": answer}]
                except InvalidArgument as error:
                    if not interactive:
                        raise
                    print(f"{error}\nThe conversation so far is kept; /clear starts again.", file=sys.stderr)


def _answer(generator: TextGenerator, messages: list[dict[str, str]], params: SamplingParams, adapter: str) -> str:
    answer = ""
    with suppress(KeyboardInterrupt), closing(generator.stream(messages, params, adapter=adapter)) as chunks:
        for chunk in chunks:
            answer += chunk.text
            show_chunk(chunk)
    print(flush=True)
    return answer
