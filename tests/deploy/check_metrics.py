"""The queries of the dashboard, the alerts and the autoscaler, against a running server."""

import json
import math
import re

import httpx
import pytest
import yaml

from tests.deploy.files import ADAPTER, ALERTS, DASHBOARD, PROMETHEUS, read_yaml
from tests.deploy.tools import running, tool
from tests.support.endpoints import free_port
from tests.support.waiting import wait_until
from triton_vllm_protocol.errors import ERRORS_BY_CODE

_LABEL_LIST = re.compile(r"\b(by|without|on|ignoring) \([^)]*\)|\{[^}]*\}|\[[^]]*\]")
_NAME = re.compile(r"(?<![\w.:])[a-zA-Z_:][\w:]*(?![\w:(])")
_KEYWORDS = {"and", "or", "unless", "sum", "max", "min", "avg", "bool"}


def metric_names(query):
    return set(_NAME.findall(_LABEL_LIST.sub("", query))) - _KEYWORDS


def dashboard_queries():
    dashboard = json.loads(DASHBOARD.read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    [models] = (each for each in dashboard["templating"]["list"] if each["type"] == "query")
    queries.append(re.sub(r"label_values\((.*), (\w+)\)", r'\1{\2!=""}', models["query"]))
    variables = {"$model": models["allValue"], "$__rate_interval": "1m", "$__range": "30m"}
    return [fill(query, variables) for query in queries]


def autoscaler_queries():
    [rule] = read_yaml(ADAPTER)["rules"]["custom"]
    fields = {
        "<<.Series>>": rule["seriesQuery"].partition("{")[0],
        "<<.LabelMatchers>>": 'namespace="serving",pod=~"server"',
        "<<.GroupBy>>": "pod",
    }
    return [rule["seriesQuery"], fill(rule["metricsQuery"], fields)]


def alert_queries():
    return [rule["expr"] for group in read_yaml(ALERTS)["groups"] for rule in group["rules"]]


def fill(query, variables):
    for name, value in variables.items():
        query = query.replace(name, value)
    return query


@pytest.fixture(scope="module")
def ask(server, tmp_path_factory):
    """Query a real Prometheus that has watched the server answer and refuse requests."""
    folder, address = tmp_path_factory.mktemp("prometheus"), f"127.0.0.1:{free_port()}"
    [job] = read_yaml(PROMETHEUS)["scrape_configs"]
    as_a_pod = {"namespace": "serving", "pod": "server"}
    job["static_configs"] = [{"targets": [f"127.0.0.1:{server.metrics_port}"], "labels": as_a_pod}]
    config = {"global": {"scrape_interval": "500ms"}, "scrape_configs": [job]}
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]

    def query(text):
        reply = http.get(f"http://{address}/api/v1/query", params={"query": text}).json()
        assert reply["status"] == "success", reply
        return [float(series["value"][1]) for series in reply["data"]["result"]]

    def has_seen_traffic():
        for max_tokens in (8, -1):
            request = {"text_input": "a" * 400, "parameters": {"max_tokens": max_tokens}}
            http.post(f"{server.http}/v2/models/vllm_model/generate", json=request)
        watched = ("vllm:e2e_request_latency_seconds_count", "triton_vllm:request_errors_total")
        return all(query(f"increase({name}[1m]) > 1") for name in watched)

    with (
        httpx.Client(timeout=120) as http,
        running(*tool("prometheus"), *flags, f"--web.listen-address={address}", cwd=folder) as said,
    ):
        wait_until(lambda: said("Server is ready"), "Prometheus")
        wait_until(has_seen_traffic, "Prometheus to scrape the server")
        yield query


def test_names_are_found_in_a_query():
    query = 'sum by (a, b) (rate(x:y_total{c=~"d|e"}[5m])) > 0.5 and absent(up{job="f"}) or z'
    assert metric_names(query) == {"x:y_total", "up", "z"}


@pytest.mark.parametrize("queries", [dashboard_queries, alert_queries, autoscaler_queries])
def test_every_named_metric_exists(ask, queries):
    names = {name for query in queries() for name in metric_names(query)}
    assert names and [name for name in names if not ask(name)] == []


@pytest.mark.parametrize("queries", [dashboard_queries, autoscaler_queries])
def test_every_query_gives_numbers(ask, queries):
    answers = {query: ask(query) for query in queries()}
    assert [query for query, values in answers.items() if not any(map(math.isfinite, values))] == []


def test_the_alerts_select_the_real_job_and_real_error_codes(ask):
    rules = "".join(alert_queries())
    for selector in set(re.findall(r"up\{.*?\}", rules)):
        assert ask(selector) == [1]
    codes = {code for group in re.findall(r'code=~?"(.*?)"', rules) for code in group.split("|")}
    assert codes and codes <= ERRORS_BY_CODE.keys()
    assert ask('triton_vllm:request_errors_total{code="INVALID_ARGUMENT"} > 0')
