"""The docs' links, commands and examples."""

import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from pathlib import Path

import pytest
from tokenizers import pre_tokenizers, trainers

import jaxserve
from jaxserve import SamplingParams
from jaxserve.cli.parser import build_parser, given_model_options
from jaxserve.config.cluster import check_cluster
from jaxserve.config.options import DEFAULT_MODEL, Options, flag
from jaxserve.config.sources import load_options
from scripts.bench.server import Server
from tests import tiny
from tests.programs import program

ROOT = Path(__file__).parent.parent
PAGES = {page: page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]}
# These wait for ever, time a chip, or name the reader's own server or adapter. Other tests start such servers.
ONLY_PARSED = "jaxserve serve", "jaxserve bench kernels", "HOST:", "sql"
# Examples with these words are only compiled here. Agents, adapters and Tunix have tests of their own.
FRAMEWORKS = "langchain_openai", "litellm", "def weather(", "load_adapter(", "tunix"
SMALL = {"LOAD_FORMAT": "dummy", "MAX_NUM_SEQS": "8", "MAX_NUM_BATCHED_TOKENS": "8", "MAX_MODEL_LEN": "512"}


def blocks(language):
    return [block for text in PAGES.values() for block in re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)]


def commands(block):
    block = block.replace("\\\n", "").replace(".venv/bin/", "").replace("./scripts/serve", "jaxserve serve")
    return [line for line in block.splitlines() if line.strip() and not line.startswith("#")]


def test_docs_name_every_option_sampling_field_and_public_name():
    options, api = (PAGES[ROOT / "docs" / name] for name in ("options.md", "api.md"))
    flags = [flag(f"no_{option.name}" if option.default is True else option.name) for option in fields(Options)]
    assert [name for name in flags if f"`{name}`" not in options] == []
    names = [entry.name for entry in fields(SamplingParams)] + jaxserve.__all__
    assert [name for name in names if not re.search(rf"`[\w.]*{name}\b", api)] == []


def test_every_link_leads_to_a_file_and_a_heading():
    def leads(page, link):
        name, _, anchor = link.partition("#")
        target = (page.parent / name).resolve() if name else page
        headings = re.findall(r"^#+ (.*)", PAGES.get(target, ""), re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
        return target.exists() and anchor in ("", *anchors)

    links = [(page, link) for page, text in PAGES.items() for link in re.findall(r"\]\((?!http)([^)]+)\)", text)]
    assert links and [(page.name, link) for page, link in links if not leads(page, link)] == []


def test_every_command_has_flags_and_files_that_exist(monkeypatch):
    monkeypatch.setenv("JAXSERVE_HANDOFF_KEY", "key")
    lines = [shlex.split(line.removesuffix("&"), comments=True) for block in blocks("sh") for line in commands(block)]
    for words in lines:
        if words[0] == "jaxserve" and (arguments := build_parser().parse_args(words[1:])).command == "serve":
            check_cluster(load_options(given_model_options(arguments), serving=True))
    named = {word for words in lines for word in words if re.match(r"(\./)?scripts[/.]", word)}
    paths = [ROOT / (f"{name.replace('.', '/')}.py" if name.startswith("scripts.") else name) for name in named]
    assert named and [path for path in paths if not path.exists()] == []


def test_every_python_example_compiles():
    assert [compile(block, "<docs>", "exec") for block in blocks("python")]


def test_the_readme_leads_to_every_page():
    readme = PAGES[ROOT / "README.md"]
    paths = [page.relative_to(ROOT).as_posix() for page in PAGES if page.name != "README.md"]
    assert paths and [path for path in paths if f"({path})" not in readme] == []


def write_stand_in(folder):
    """One layer with the default model's width, heads and context, and a tokenizer that has learnt the docs' words."""
    sizes = {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64}
    config = tiny.LLAMA | sizes | {"vocab_size": 4096, "num_hidden_layers": 1, "max_position_embeddings": 8192}
    tokenizer = tiny.byte_tokenizer()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=4096, special_tokens=tiny.SPECIAL, initial_alphabet=alphabet)
    tokenizer.train_from_iterator(PAGES.values(), trainer)
    tiny.write_model(folder, config, tokenizer=tokenizer)
    (folder / "generation_config.json").write_text(json.dumps({"max_new_tokens": 8}))
    return folder


@pytest.mark.slow
def test_the_examples_run(tmp_path):
    """On a stand-in for the default model, which does not always download, and with the server's own ports."""
    model = write_stand_in(tmp_path / "model")
    path = os.pathsep.join([str(Path(sys.executable).parent), str(Path(program("grpcurl")).parent), os.environ["PATH"]])
    usual = os.environ | {"PATH": path, "JAXSERVE_MODEL": str(model)}
    small = usual | {f"JAXSERVE_{name}": value for name, value in SMALL.items()}

    def run(number, script):
        code = script.startswith(("import", "from"))
        script = re.sub(r"--num-prompts \d+", "--num-prompts 6", script).replace(DEFAULT_MODEL, str(model))
        script = script.replace("localhost:50051", server.address).replace("localhost:8000", server.http_address)
        script = re.sub("jaxserve bench(?! --server)", f"jaxserve bench --server {server.address}", script)
        if "--tune" in script:  # which would fail if this machine were too slow for the limits
            script = re.sub(r"(ttft|tpot):\d+", r"\1:600000", script)
        (folder := tmp_path / str(number)).mkdir()
        command = [sys.executable, "-c", script] if code else ["bash", "-ec", script.replace("\ncurl", "\ncurl --fail")]
        env = usual if "simulate" in script else small
        done = subprocess.run(command, cwd=folder, env=env, input="Hi\n", capture_output=True, text=True, timeout=400)
        return None if done.returncode == 0 else script + done.stderr[-500:]

    def runnable(line):
        return line.startswith(("jaxserve", "grpcurl", "curl", "echo")) and not any(map(line.count, ONLY_PARSED))

    scripts = ["\n" + "\n".join(lines) for block in blocks("sh") if (lines := list(filter(runnable, commands(block))))]
    scripts += [block for block in blocks("python") if not any(map(block.count, FRAMEWORKS))]
    with Server(model, "--profile-dir", tmp_path / "traces", env=small) as server, ThreadPoolExecutor(2) as threads:
        outcomes = list(threads.map(run, range(99), scripts))
    assert len(outcomes) > 12 and not any(outcomes), "\n\n".join(filter(None, outcomes))
