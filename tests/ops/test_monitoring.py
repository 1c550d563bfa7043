"""The dashboard, the alerts and the docs, against a real Prometheus that scrapes a real front."""

import json
import math
import re
import subprocess
import sys
import time
import urllib.parse
import urllib.request
from contextlib import suppress
from itertools import product
from pathlib import Path

import psutil
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from jaxserve import Client, Error, SamplingParams
from tests.programs import program
from tests.scripted import script
from tests.server.helpers import eventually, scripted_server

ROOT = Path(__file__).parents[2]
MONITORING = ROOT / "scripts/monitoring"
DASHBOARD = json.loads((MONITORING / "dashboard.json").read_text())
PANELS = {panel["title"]: panel for panel in DASHBOARD["panels"] if panel["type"] != "row"}
SLOTS, PAGES, DELAY = 4, 8, 0.004

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the process_ series exist only on Linux")


def get(address, path, **parameters):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{address}{path}?{urllib.parse.urlencode(parameters)}", timeout=30) as reply:
        return reply.read().decode()


class Prometheus:
    def __init__(self, process):
        (listener,) = eventually(lambda: [one for one in process.net_connections() if one.status == "LISTEN"])
        self.address, self.began = f"127.0.0.1:{listener.laddr.port}", time.time()

    def api(self, path, **parameters):
        return json.loads(get(self.address, f"/api/v1/{path}", **parameters))["data"]

    def now(self, query):
        with suppress(urllib.error.HTTPError):  # 503 while it starts
            return self.api("query", query=query)["result"]

    def lines(self, target, instance=".+"):
        """What Grafana would draw for a query: the values of each line, by its name in the legend."""
        query = (
            target["expr"].replace("$instance", instance).replace("$__rate_interval", "5s").replace("$__range", "1h")
        )
        drawn = self.api("query_range", query=query, start=self.began, end=time.time(), step=0.1)["result"]
        legend = target["legendFormat"].replace("{{", "{").replace("}}", "}")
        return {
            legend.format(**line["metric"]): [float(text) for _, text in line["values"] if math.isfinite(float(text))]
            for line in drawn
        }


@pytest.fixture(scope="module")
def server(roomy_model):
    with scripted_server(roomy_model, "--max-num-seqs", SLOTS, "--num-pages", PAGES) as server:
        yield server


@pytest.fixture(scope="module")
def prometheus(server, tmp_path_factory):
    """On the shipped config, made faster. It has seen a prefix hit, preemption, a failure and a lost engine."""
    folder, config = tmp_path_factory.mktemp("prometheus"), yaml.safe_load((MONITORING / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "200ms", "evaluation_interval": "200ms"}
    config["rule_files"] = [str(MONITORING / name) for name in config["rule_files"]]
    config["scrape_configs"][0]["static_configs"][0]["targets"] = [server.http_address]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    flags = "--config.file=prometheus.yml", "--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:0"
    with psutil.Popen([program("prometheus"), *flags], cwd=folder, stdin=subprocess.DEVNULL) as process:
        try:
            prometheus = Prometheus(process)
            eventually(lambda: prometheus.now("jaxserve_ready == 1"), 60)
            load(server, prometheus)
            eventually(lambda: prometheus.now("jaxserve_engine_restarts_total == 1 and jaxserve_ready == 1"))
            yield prometheus
        finally:
            process.kill()


def load(server, prometheus):
    with Client(server.address, timeout=60) as client:
        slowly, params = script(delay=DELAY), SamplingParams(max_tokens=60, ignore_eos=True)

        def seen_running():
            client.generate([[7] * 40], params, cache_salt=slowly)
            return prometheus.now("max_over_time(jaxserve_requests_running[1h]) > 0")

        seen_running()  # fills the prefix cache
        eventually(seen_running)
        client.generate([[10 + number] * 40 for number in range(3)], params, cache_salt=slowly)  # more than the pool
        with pytest.raises(Error, match="finite"):
            client.generate("a", params, cache_salt=script(nan=0))
    server.engine.kill()


@on_linux
@pytest.mark.slow
@pytest.mark.parametrize("title", PANELS)
def test_every_query_of_a_panel_draws_a_line_for_the_chosen_server_alone(prometheus, title):
    for target in PANELS[title]["targets"]:
        assert (lines := prometheus.lines(target)) and all(lines.values()), target["expr"]
        assert prometheus.lines(target, instance="another") == {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("title", "line", "low", "high"),
    [
        ("Servers ready", "ready", 1, 1),
        ("Engine restarts", "restarts", 1, 2),  # `increase` extrapolates
        ("Compilations while serving", "compilations", 0, 0),
        ("Failed or refused", "share", 0.02, 1),
        ("Calls by outcome", "INTERNAL", 0.05, 1),
        ("Calls by protocol", "grpc", 0.1, 10),
        ("Tokens a second", "output", 5, 2 / DELAY),
        ("Inter-token latency", "p50", DELAY / 2, 1),
        ("Requests", "slots", SLOTS, SLOTS),
        ("Requests", "running", 1, 3),
        ("Batch fill and padding", "fill", 1 / SLOTS, 3 / SLOTS),
        ("KV pool", "used", 3 / PAGES, 1),
        ("Prefix hits", "hits", 0.1, 32 / 40),
        ("Preemptions and swapping", "preemptions", 0.05, 20),
    ],
)
def test_peak_of_a_line_fits_the_load(prometheus, title, line, low, high):
    peak = max(value for target in PANELS[title]["targets"] for value in prometheus.lines(target).get(line, []))
    assert low - 1e-6 <= peak <= high + 1e-6


@pytest.mark.slow
def test_server_variable_lists_the_server(prometheus, server):
    (variable,) = (one for one in DASHBOARD["templating"]["list"] if one["name"] == "instance")
    series, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
    assert prometheus.api(f"label/{label}/values", **{"match[]": series}) == [server.http_address]


@on_linux
@pytest.mark.slow
def test_alerts_read_series_that_exist_and_the_lost_engine_fires_its_own(prometheus, server):
    firing = eventually(lambda: prometheus.now('ALERTS{alertstate="firing"}'))
    named = [(alert["metric"]["alertname"], alert["metric"]["instance"]) for alert in firing]
    assert named == [("JaxserveEngineRestarted", server.http_address)]
    (group,) = prometheus.api("rules")["groups"]
    for rule in group["rules"]:
        selectors = re.findall(r"\b(?:up\b|(?:jaxserve|process)_\w+)(?:\{.*?\})?", rule["query"])
        assert rule["health"] == "ok" and selectors
        assert [one for one in selectors if not prometheus.now(f"last_over_time({one}[1h])")] == []


@on_linux
@pytest.mark.slow
def test_docs_list_every_series_with_its_type_and_labels(server):
    served = set()
    for family in text_string_to_metric_families(get(server.http_address, "/metrics")):
        labels = frozenset(family.samples[0].labels) - {"le"}
        served.add((family.name + "_total" * (family.type == "counter"), family.type, labels))
    rows = re.findall(r"^\| `([a-z_:]+)(?:\{(.*)\})?` \| (\w+) \|", (ROOT / "docs/monitoring.md").read_text(), re.M)
    assert {(name, kind, frozenset(re.findall(r"\w+", labels))) for name, labels, kind in rows} == served


def test_panels_have_their_own_ids_and_places_and_the_chosen_data_source():
    cells = []
    for place in (panel["gridPos"] for panel in DASHBOARD["panels"]):
        cells += product(range(place["x"], place["x"] + place["w"]), range(place["y"], place["y"] + place["h"]))
    assert len(cells) == len(set(cells)) and max(x for x, _ in cells) < 24
    assert len({panel["id"] for panel in DASHBOARD["panels"]}) == len(DASHBOARD["panels"])
    assert {panel["datasource"]["uid"] for panel in PANELS.values()} == {"${datasource}"}
