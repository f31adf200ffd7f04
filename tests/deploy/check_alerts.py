"""The Prometheus files, by promtool."""

import shutil
from pathlib import Path

from tests.deploy.files import ALERTS, PROMETHEUS, read_yaml
from tests.deploy.tools import run, tool

CASES = Path(__file__).with_name("alerts_test.yml")


def test_the_configuration_loads_the_rules(tmp_path):
    for path in (PROMETHEUS, ALERTS):  # side by side, as docker-compose.yml mounts them
        shutil.copy(path, tmp_path)
    report = run(*tool("promtool"), "check", "config", tmp_path / PROMETHEUS.name).stdout
    assert f"{len(read_yaml(ALERTS)['groups'][0]['rules'])} rules found" in report


def test_every_alert_fires_when_it_should():
    assert "SUCCESS" in run(*tool("promtool"), "test", "rules", CASES).stdout
    cases = [case for test in read_yaml(CASES)["tests"] for case in test["alert_rule_test"]]
    fired = {case["alertname"] for case in cases if case.get("exp_alerts")}
    assert fired == {rule["alert"] for rule in read_yaml(ALERTS)["groups"][0]["rules"]}
