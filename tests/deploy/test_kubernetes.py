"""The manifests, against Kubernetes' schemas and against the server. No cluster is asked."""

import copy
import math

import pytest
import yaml
from kubernetes_validate.utils import SchemaNotFoundError, ValidationError, validate

from jaxserve.cli.parser import build_parser, given_model_options
from jaxserve.config.sources import load_options
from scripts.deploy.bundle import ROOT
from tests.server.helpers import http, scripted_server

VERSION = "1.33"
FILES = {
    path.stem: {entry["kind"]: entry for entry in yaml.safe_load_all(path.read_text())}
    for path in (ROOT / "scripts/kubernetes").glob("*.yaml")
}
ONE, SEVERAL = FILES["one-host"], FILES["several-hosts"]
DEPLOYMENT, SET = ONE["Deployment"], SEVERAL["LeaderWorkerSet"]
GROUP = SET["spec"]["leaderWorkerTemplate"]
PODS = {"alone": DEPLOYMENT["spec"]["template"], "leader": GROUP["leaderTemplate"], "follower": GROUP["workerTemplate"]}
each_pod = pytest.mark.parametrize("pod", [pod["spec"] for pod in PODS.values()], ids=PODS)


def as_resource(template):
    return {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": "a"}, "template": template}


def ports(pod):
    return {port["name"]: port["containerPort"] for port in pod["containers"][0]["ports"]}


def test_all_that_has_a_schema_here_fits_it():
    unchecked = set()
    for resource in *(entry for file in FILES.values() for entry in file.values()), *map(as_resource, PODS.values()):
        try:
            validate(resource, VERSION, strict=True)
        except SchemaNotFoundError:
            unchecked.add(resource["kind"])
    assert unchecked == {"LeaderWorkerSet", "PodMonitoring"}


def test_the_schema_would_notice_a_typo_in_a_groups_pod():
    template = copy.deepcopy(PODS["follower"])
    container = template["spec"]["containers"][0]
    container["readynessProbe"] = container.pop("readinessProbe")
    with pytest.raises(ValidationError, match="readynessProbe"):
        validate(as_resource(template), VERSION, strict=True)


@each_pod
def test_the_server_takes_a_pods_flags_and_has_time_to_drain(pod, monkeypatch):
    (container,) = pod["containers"]
    for variable in container["env"]:
        monkeypatch.setenv(variable["name"], variable.get("value", "secret"))
    options = load_options(given_model_options(build_parser().parse_args(["serve", *container["args"]])), serving=True)
    assert (options.host, options.api_key) == ("0.0.0.0", ("secret",))
    assert ports(pod) == {"grpc": options.port, "http": options.http_port}
    assert 0 < options.drain_delay_seconds < options.drain_seconds < pod["terminationGracePeriodSeconds"] - 5


def test_only_a_pod_that_serves_is_asked_for_its_health_and_never_to_be_killed():
    for name, pod in PODS.items():
        probes = [
            pod["spec"]["containers"][0][f"{kind}Probe"]["httpGet"] for kind in ("startup", "liveness", "readiness")
        ]
        assert [probe["path"] for probe in probes] == ["/live", "/live", "/live" if name == "follower" else "/health"]
        assert {probe["port"] for probe in probes} == {"http"}


def test_a_group_fills_its_slice_and_starts_again_as_one():
    leader, follower = (copy.deepcopy(PODS[name]["spec"]) for name in ("leader", "follower"))
    for pod, hosts in (PODS["alone"]["spec"], 1), (leader, GROUP["size"]):
        chips = math.prod(map(int, pod["nodeSelector"]["cloud.google.com/gke-tpu-topology"].split("x")))
        assert chips == hosts * pod["containers"][0]["resources"]["limits"]["google.com/tpu"]
    for pod in leader, follower:
        del pod["containers"][0]["readinessProbe"]
    assert leader == follower
    assert (GROUP["restartPolicy"], SET["spec"]["startupPolicy"]) == ("RecreateGroupOnPodRestart", "LeaderCreated")


def test_traffic_scrapes_and_scaling_reach_the_pods_that_serve():
    name = SET["metadata"]["name"]
    leaders = {"leaderworkerset.sigs.k8s.io/name": name, "leaderworkerset.sigs.k8s.io/worker-index": "0"}
    for file, owner, labels in (ONE, DEPLOYMENT, PODS["alone"]["metadata"]["labels"]), (SEVERAL, SET, leaders):
        service, monitoring = file["Service"]["spec"], file["PodMonitoring"]["spec"]
        assert service["selector"] == monitoring["selector"]["matchLabels"] == labels
        assert {port["targetPort"]: port["port"] for port in service["ports"]} == ports(PODS["alone"]["spec"])
        target = {"apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": owner["metadata"]["name"]}
        assert file["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"] == target
        assert "replicas" not in owner["spec"]  # or each `kubectl apply` would undo the scaling
    assert SEVERAL["Service"]["metadata"]["name"] != name


@pytest.mark.slow
def test_the_server_answers_the_probes_and_has_the_series_without_a_key(tiny_llama):
    with scripted_server(tiny_llama, "--api-key", "secret") as server, http(server) as web:
        for pod in PODS.values():
            paths = [probe["httpGet"]["path"] for key, probe in pod["spec"]["containers"][0].items() if "Probe" in key]
            assert [web.get(path).status_code for path in paths] == [200] * 3
        for file in FILES.values():
            (endpoint,) = file["PodMonitoring"]["spec"]["endpoints"]
            (metric,) = file["HorizontalPodAutoscaler"]["spec"]["metrics"]
            _, series, kind = metric["pods"]["metric"]["name"].split("|")
            assert endpoint["port"] == "http" and f"# TYPE {series} {kind}\n" in web.get(endpoint["path"]).text
