"""The chart under several sets of values: valid for Kubernetes, and consistent in itself."""

import base64
import json
import tomllib
from pathlib import PurePosixPath

import pytest
import yaml

from tests.deploy.commands import parse
from tests.deploy.files import ADAPTER, ALERTS, CHART, DASHBOARD, compose, helm, read_yaml, render
from tests.deploy.tools import run, tool
from tests.support.runtime import ROOT
from triton_vllm_gateway.flags import DATABASE_VARIABLE

NAME = "llm-triton-vllm"
KEYS = {"apiKeys": ["first-key", "second-key"]}
VALUES = {
    "least": {"gateway": KEYS},
    "cpu": {
        "server": {"image": "triton-vllm-cpu:0.1.0", "gpus": 0, "hubToken": "hf_example"},
        "gateway": {"allowAnonymous": True},
        "modelCache": {"persistent": True, "storageClass": "shared"},
        "networkPolicy": {"enabled": False},
        "tls": {"serverSecret": "server-tls"},
    },
    "everything": {
        "imagePullSecrets": [{"name": "registry"}],
        "server": {
            "models": ["owner/first", "owner/second"],
            "args": ["--engine-arg=tensor_parallel_size=2", '--engine-arg=hf_overrides={"a": 1}'],
            "env": [{"name": "NCCL_DEBUG", "value": "WARN"}],
            "hubTokenSecret": "hub",
            "gpus": 2,
            "resources": {"limits": {"memory": "64Gi"}},
            "runtimeClassName": "nvidia",
            "nodeSelector": {"pool": "gpu"},
            "podAnnotations": {"team": "serving"},
        },
        "modelCache": {"existingClaim": "weights"},
        "autoscaling": {"enabled": True},
        "gateway": {
            "apiKeysSecret": "keys",
            "databaseSecret": "database",
            "httpsSecret": "https",
            "args": ["--access-log"],
        },
        "tls": {"serverSecret": "server-tls", "clientSecret": "client-tls", "serverName": "llm"},
        "networkPolicy": {"clients": [{"podSelector": {"matchLabels": {"app": "jobs"}}}]},
        "monitoring": {
            "prometheusOperator": True,
            "grafanaDashboard": True,
            "labels": {"release": "prometheus"},
        },
    },
    "own-repository": {
        "server": {
            "models": [],
            "args": ["--model-repository=/models"],
            "volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "models"}}],
            "volumeMounts": [{"name": "models", "mountPath": "/models"}],
        },
        "gateway": {"enabled": False},
        "networkPolicy": {"scrapers": []},
    },
}


@pytest.fixture(scope="module")
def rendered():
    return {name: render(values) for name, values in VALUES.items()}


@pytest.fixture(params=VALUES)
def objects(request, rendered):
    return rendered[request.param]


def of_kind(objects, *kinds):
    return [each for (kind, _), each in objects.items() if kind in kinds]


def pod(objects, component):
    return objects["Deployment", f"{NAME}-{component}"]["spec"]["template"]["spec"]


def container(objects, component):
    return pod(objects, component)["containers"][0]


def selected(objects, labels):
    templates = (each["spec"]["template"] for each in of_kind(objects, "Deployment"))
    [template] = (
        each for each in templates if labels.items() <= each["metadata"]["labels"].items()
    )
    return template


@pytest.mark.parametrize("name", VALUES)
def test_helm_lint(name):
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART, values=VALUES[name]).stdout


@pytest.mark.parametrize("version", ["1.27", "1.35"])
def test_kubernetes_schemas(rendered, version, tmp_path):
    every = [each for objects in rendered.values() for each in objects.values()]
    built_in = [each for each in every if not each["apiVersion"].startswith("monitoring.coreos")]
    distinct = list({json.dumps(each): each for each in built_in}.values())
    (tmp_path / "all.yaml").write_text(yaml.safe_dump_all(distinct))
    done = run(*tool("kubernetes-validate"), "--strict", "-k", version, tmp_path / "all.yaml")
    assert done.stdout.count(" passed for resource ") == len(distinct), done.stdout


def test_selectors_and_ports_lead_to_one_deployment(objects):
    for service in of_kind(objects, "Service"):
        [target] = selected(objects, service["spec"]["selector"])["spec"]["containers"]
        offered = {port["name"] for port in target["ports"]}
        assert {port["targetPort"] for port in service["spec"]["ports"]} <= offered
    for each in of_kind(objects, "Deployment", "PodDisruptionBudget", "PodMonitor"):
        assert selected(objects, each["spec"]["selector"]["matchLabels"])


def test_every_file_that_a_command_names_is_mounted(objects):
    for deployment in of_kind(objects, "Deployment"):
        spec = deployment["spec"]["template"]["spec"]
        [only] = spec["containers"]
        mounts = {mount["mountPath"]: mount["name"] for mount in only["volumeMounts"] or []}
        assert set(mounts.values()) == {volume["name"] for volume in spec["volumes"] or []}
        for path in (PurePosixPath(word.partition("=")[2]) for word in only["args"]):
            assert not path.is_absolute() or any(map(path.is_relative_to, mounts))


def test_the_servers_command_ports_and_probes(objects):
    server = container(objects, "server")
    options = parse(server["args"])
    assert {port["name"]: port["containerPort"] for port in server["ports"]} == {
        "grpc": options.grpc_port,
        "http": options.http_port,
        "metrics": options.metrics_port,
    }
    leaving = int(server["lifecycle"]["preStop"]["exec"]["command"][1])
    assert leaving + options.drain_timeout < pod(objects, "server")["terminationGracePeriodSeconds"]

    probes = [server[f"{kind}Probe"] for kind in ("startup", "readiness", "liveness")]
    checks = [parse(probe["exec"]["command"]) for probe in probes]
    assert [(each.check, each.live) for each in checks] == [(True, False)] * 2 + [(True, True)]
    startup, _, liveness = (each["periodSeconds"] * each["failureThreshold"] for each in probes)
    assert liveness >= startup


@pytest.mark.parametrize("name", ["least", "cpu", "everything"])
def test_the_gateway_uses_the_headless_service(rendered, name):
    objects = rendered[name]
    options = parse(container(objects, "gateway")["args"])
    assert options.url == f"{NAME}-replicas.serving.svc:8001"
    assert objects["Service", f"{NAME}-replicas"]["spec"]["clusterIP"] == "None"
    ports = [port["containerPort"] for port in container(objects, "gateway")["ports"]]
    assert ports == [options.port, options.grpc_port]
    assert options.shutdown_timeout < pod(objects, "gateway")["terminationGracePeriodSeconds"]


def test_gpus(rendered):
    limits = {
        name: container(rendered[name], "server")["resources"].get("limits") for name in VALUES
    }
    assert limits["least"] == {"nvidia.com/gpu": 1}
    assert limits["everything"] == {"nvidia.com/gpu": 2, "memory": "64Gi"}
    assert limits["cpu"] is None


@pytest.mark.parametrize(
    ("name", "component", "variable", "value"),
    [
        ("least", "gateway", "TRITON_VLLM_API_KEYS", "first-key,second-key"),
        ("cpu", "server", "HF_TOKEN", "hf_example"),
    ],
)
def test_a_secret_arrives_by_reference_only(rendered, name, component, variable, value):
    objects = rendered[name]
    [setting] = container(objects, component)["env"]
    source = setting["valueFrom"]["secretKeyRef"]
    stored = objects["Secret", source["name"]]["data"][source["key"]]
    assert (setting["name"], base64.b64decode(stored).decode()) == (variable, value)
    assert value.split(",")[0] not in json.dumps(list(objects.values()))


def test_the_databases_url_comes_from_its_secret(rendered):
    settings = {each["name"]: each for each in container(rendered["everything"], "gateway")["env"]}
    source = settings[DATABASE_VARIABLE]["valueFrom"]["secretKeyRef"]
    assert source == {"name": "database", "key": "url"}


def test_the_gateway_never_holds_the_servers_key(rendered):
    volumes = pod(rendered["everything"], "gateway")["volumes"]
    secrets = [volume["secret"] for volume in volumes if volume["name"] != "tmp"]
    [servers] = (each for each in secrets if each["secretName"] == "server-tls")
    assert [item["key"] for item in servers["items"]] == ["ca.crt"]


def test_the_network_policy_has_no_rule_that_admits_everyone(rendered):
    def rules(name):
        ingress = rendered[name]["NetworkPolicy", f"{NAME}-server"]["spec"]["ingress"] or []
        assert all(rule["from"] for rule in ingress)
        return [[port["port"] for port in rule["ports"]] for rule in ingress]

    assert rules("least") == [["grpc"], ["metrics"]]
    assert rules("everything") == [["grpc"], ["grpc"], ["metrics"]]
    assert rules("own-repository") == []


def test_the_autoscaler_owns_the_replica_count_and_reads_the_adapters_metric(rendered):
    objects = rendered["everything"]
    scaler = objects["HorizontalPodAutoscaler", f"{NAME}-server"]["spec"]
    assert "replicas" not in objects["Deployment", scaler["scaleTargetRef"]["name"]]["spec"]
    assert rendered["least"]["Deployment", f"{NAME}-server"]["spec"]["replicas"] == 2
    [rule] = read_yaml(ADAPTER)["rules"]["custom"]
    assert [each["pods"]["metric"]["name"] for each in scaler["metrics"]] == [rule["name"]["as"]]


def test_rules_and_dashboard_arrive_unchanged(rendered):
    objects = rendered["everything"]
    assert objects["PrometheusRule", NAME]["spec"] == read_yaml(ALERTS)
    assert [*objects["ConfigMap", f"{NAME}-dashboard"]["data"].values()] == [DASHBOARD.read_text()]
    monitor = objects["PodMonitor", NAME]["spec"]
    labels = selected(objects, monitor["selector"]["matchLabels"])["metadata"]["labels"]
    assert f'job="{labels[monitor["jobLabel"]]}"' in ALERTS.read_text()


def test_the_longest_release_name_still_gives_dns_labels():
    services = of_kind(render(VALUES["least"], release="r" * 53), "Service")
    assert max(len(each["metadata"]["name"]) for each in services) <= 63


def test_versions_and_image_names_agree(rendered):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert read_yaml(CHART / "Chart.yaml")["appVersion"] == version
    for component in ("server", "gateway"):
        image = container(rendered["least"], component)["image"]
        assert image == compose()[component]["image"] and image.endswith(f":{version}")


def test_the_cache_holds_a_70b_model_in_16_bits(rendered):
    pod = rendered["least"]["Deployment", f"{NAME}-server"]["spec"]["template"]["spec"]
    [own] = [each["emptyDir"]["sizeLimit"] for each in pod["volumes"] if each["name"] == "cache"]
    claim = rendered["cpu"]["PersistentVolumeClaim", f"{NAME}-cache"]["spec"]["resources"]
    for size in (own, claim["requests"]["storage"]):
        assert int(size.removesuffix("Gi")) * 2**30 > 2 * 70.6e9


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"gateway": {}}, "gateway.apiKeys"),
        ({"gateway": KEYS | {"allowAnonymous": True}}, "gateway.allowAnonymous"),
        ({"gateway": {"apiKeys": ["a,b"]}}, "apiKeys"),
        ({"server": {"replica": 3}}, "replica"),
        ({"server": {"gpus": -1}}, "gpus"),
        ({"server": {"hubToken": "a", "hubTokenSecret": "b"}}, "server.hubTokenSecret"),
        ({"modelCache": {"persistent": True, "existingClaim": "a"}}, "modelCache.existingClaim"),
        ({"tls": {"clientSecret": "a"}}, "tls.serverSecret"),
        ({"autoscaling": {"minReplicas": 9}}, "autoscaling.maxReplicas"),
    ],
)
def test_bad_values_are_refused_by_name(values, named):
    done = helm("template", "llm", CHART, values={"gateway": KEYS} | values, check=False)
    assert done.returncode and named in done.stderr
