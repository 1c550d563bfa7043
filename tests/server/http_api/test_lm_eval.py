"""lm-evaluation-harness as a client of a real server, which also tokenizes for it."""

import json
import os
import subprocess
import sys

import pytest

from jaxserve import Client, SamplingParams
from scripts.bench.server import Server
from tests import tiny

pytestmark = pytest.mark.slow

QUESTIONS = ["The sky is", "Two and two make", "Café au"]
CHOICES = [" blue", " four", " lait"]
TASKS = {
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "x",
        "generation_kwargs": {"until": ["\n\n"], "max_gen_toks": 12, "do_sample": False, "num_beams": 1},
        "metric_list": [{"metric": "exact_match"}],
    },
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_target": "label",
        "doc_to_choice": [choice.strip() for choice in CHOICES],
        "metric_list": [{"metric": "acc"}],
    },
}


@pytest.mark.thorough
def test_generative_and_loglikelihood_tasks_get_what_the_grpc_api_gives(tiny_llama, tmp_path):
    rows = tmp_path / "rows.jsonl"
    rows.write_text("".join(json.dumps({"q": text, "label": n}) + "\n" for n, text in enumerate(QUESTIONS)))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(rows)}}, "test_split": "test"}
    for name, task in TASKS.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name, "doc_to_text": "q"} | data | task))
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(tmp_path / "cache"), "no_proxy": "*"}

    with Server(tiny_llama, *tiny.flags(tiny.OPTIONS), "--served-model-name", "tiny") as server:
        model = f"model=tiny,base_url=http://{server.http_address}/v1/completions,tokenizer_backend=remote"
        command = [sys.executable, "-m", "lm_eval", "--model", "local-completions", "--model_args", model]
        command += ["--tasks", "write,choose", "--include_path", tmp_path, "--batch_size", "4"]
        command += ["--log_samples", "--output_path", tmp_path / "out"]
        run = subprocess.run(command, env=os.environ | offline, cwd=tmp_path, capture_output=True, text=True)
        assert run.returncode == 0, run.stderr

        def samples(task):
            (file,) = tmp_path.glob(f"out/*/samples_{task}_*.jsonl")
            return sorted(map(json.loads, file.read_text().split("\n")[:-1]), key=lambda sample: sample["doc_id"])

        with Client(server.address) as client:
            written = client.generate(QUESTIONS, SamplingParams(max_tokens=12, temperature=0, stop="\n\n"))
            assert [sample["resps"][0][0] for sample in samples("write")] == [output.text for output in written]
            for question, sample in zip(QUESTIONS, samples("choose"), strict=True):
                params = SamplingParams(max_tokens=1, prompt_logprobs=0)
                scored = client.generate([question + choice for choice in CHOICES], params)
                sums = [sum(entry.logprob for entry in output.prompt_logprobs[-5:]) for output in scored]
                assert [float(value) for value, _ in sample["filtered_resps"]] == pytest.approx(sums, abs=1e-3)
