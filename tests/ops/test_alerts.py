"""The alert rules, under promtool."""

import re
import subprocess
from pathlib import Path

import pytest
import yaml

from jaxserve.server.metrics import CODES
from tests.programs import program

ROOT = Path(__file__).parents[2]
CASES = Path(__file__).parent / "alert_cases.yml"
RULES = yaml.safe_load((ROOT / "scripts/monitoring/alerts.yml").read_text())["groups"][0]["rules"]


def promtool(*arguments):
    result = subprocess.run([program("promtool"), *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.slow
def test_promtool_accepts_the_config_and_its_rules():
    assert f"{len(RULES)} rules found" in promtool("check", "config", ROOT / "scripts/monitoring/prometheus.yml")


@pytest.mark.slow
def test_alerts_fire_when_they_should_and_only_then():
    assert "SUCCESS" in promtool("test", "rules", CASES)


def test_every_alert_has_a_case_that_fires_and_one_that_does_not():
    checks = [check for case in yaml.safe_load(CASES.read_text())["tests"] for check in case["alert_rule_test"]]
    covered = {(check["alertname"], "exp_alerts" in check) for check in checks}
    assert covered == {(rule["alert"], fires) for rule in RULES for fires in (True, False)}


@pytest.mark.parametrize("name", ["alerts.yml", "dashboard.json"])
def test_queries_name_only_codes_that_the_server_counts(name):
    matched = re.findall(r'code=~?\\?"([^"\\]+)', (ROOT / "scripts/monitoring" / name).read_text())
    assert matched and set("|".join(matched).split("|")) <= set(CODES)


def test_docs_list_every_alert_with_its_severity_and_wait():
    text = (ROOT / "docs/monitoring.md").read_text()
    listed = re.findall(r"^\| `(Jaxserve\w+)` \| (\w+) \| (\w*) ?\|", text, re.MULTILINE)
    assert listed == [(rule["alert"], rule["labels"]["severity"], rule.get("for", "")) for rule in RULES]
