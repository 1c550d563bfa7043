"""The time to fit and render a chat of 1,000 and of 10,000 messages. Exits 1 if the second takes 20 times as long."""

import argparse
import sys
import time

from jaxserve.config.options import Options
from jaxserve.core.chat import Chat, Message
from jaxserve.processing.served_model import open_model
from jaxserve.text.tokenizer import Tokenizer

SIZES, ROUNDS, MOST_RATIO = (1_000, 10_000), 3, 20
TEXT = "word " * 300
CALL = {"role": "assistant", "content": TEXT, "tool_calls": [{"id": "a", "function": {"name": "clock"}}]}
RESULT = {"role": "tool", "tool_call_id": "a", "content": TEXT}
USER = {"role": "user", "content": TEXT}
REPEATED: dict[str, list[Message]] = {"Tool results": [RESULT], "User turns": [USER], "Calls": [CALL, RESULT]}


def seconds(tokenizer: Tokenizer, repeated: list[Message], size: int) -> float:
    """With no room for tokens, the text is given up after its first piece, so tokenizing hardly counts."""
    chat = Chat([USER, *repeated * (size // len(repeated))])
    times = []
    for _ in range(ROUNDS):
        began = time.process_time()
        tokenizer.encode(chat, most=0)
        times.append(time.process_time() - began)
    return min(times)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--chat-template")
    tokenizer = open_model(Options(**vars(parser.parse_args()), load_format="dummy")).tokenizer
    assert tokenizer
    print("| Seconds | 1,000 messages | 10,000 |\n|---|---|---|")
    ratios = []
    for name, repeated in REPEATED.items():
        short, long = (seconds(tokenizer, repeated, size) for size in SIZES)
        ratios.append(long / short)
        print(f"| {name} | {short:.2f} | {long:.2f} |")
    return int(max(ratios) > MOST_RATIO)


if __name__ == "__main__":
    sys.exit(main())
