import json

from jaxserve.cli import main

# The machine and model of the published figures.
PUBLISHED = "--tflops 300 --bandwidth-tb 2 --memory-gb 80 --weights-gb 13.5 --kv-mib 0.5 --page-size 16"


def command(folder, words):
    """The content of the command's --json file."""
    path = folder / "results.json"
    assert main([*map(str, words.split() if isinstance(words, str) else words), "--json", str(path)]) == 0
    return json.loads(path.read_text())


def simulate(folder, flags):
    return command(folder, f"simulate {PUBLISHED} {flags}")["runs"]
