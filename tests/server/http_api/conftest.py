import pytest

from jaxserve import Client
from tests import tiny
from tests.server.helpers import eventually, http, scripted_server, sdk

TEMPLATE = (
    "{{ mood }}<s>{% for m in messages %}{{ m.name or m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    from tokenizers.processors import TemplateProcessing

    tokenizer = tiny.byte_tokenizer()
    tokenizer.post_processor = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    config = tiny.LLAMA | {"max_position_embeddings": 4000}
    folder = tiny.write_model(tmp_path_factory.mktemp("model"), config, tokenizer=tokenizer)
    options = {"max_num_seqs": 8, "max_waiting": 2100, "served_model_name": "org/tiny", "chat_template": TEMPLATE}
    with scripted_server(folder, *tiny.flags(options), "--allowed-origins", '["http://App.test/"]') as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def client(server):
    """Over gRPC. It also sees that the test leaves nothing running."""
    with Client(server.address, timeout=60) as client:
        yield client
        eventually(lambda: (stats := client.stats()).running == stats.waiting == stats.pages_used == 0)


@pytest.fixture
def web(server, client):
    with http(server) as web:
        yield web


@pytest.fixture
def api(server, client):
    with sdk(server) as api:
        yield api
