import json
import random

import pytest
from tokenizers.processors import TemplateProcessing

from tests import tiny
from tests.server.grpc_api import servers
from tests.server.helpers import eventually


@pytest.fixture(scope="session")
def shared_parrot(tmp_path_factory):
    """Its tokenizer adds BOS, and its model has sampling defaults that are far from neutral."""
    tokenizer = tiny.byte_tokenizer()
    tokenizer.post_processor = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", servers.BOS)])
    folder = servers.write_model(tmp_path_factory.mktemp("parrot"), tokenizer)
    config = servers.CONFIG | {"ballast": random.Random(0).randbytes(100_000).hex()}  # so that a zip has pieces
    (folder / "config.json").write_text(json.dumps(config))
    with servers.serve(folder, "--max-num-seqs", servers.SLOTS, "--served-model-name", "polly") as parrot:
        yield parrot


@pytest.fixture
def parrot(shared_parrot):
    yield shared_parrot
    eventually(shared_parrot.idle)
