"""docker-compose.yml in every profile, as the real Compose resolves it."""

from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.deploy.commands import parse, seconds
from tests.deploy.files import DEPLOY, PROMETHEUS, compose, read_yaml
from tests.deploy.images import DOCKERFILES, last

PROFILES = {
    (): {"server", "gateway"},
    ("gpu",): {"server", "gateway"},
    ("cpu",): {"server-cpu", "gateway"},
    ("gpu", "monitoring"): {"server", "gateway", "prometheus", "grafana"},
    ("cpu", "monitoring"): {"server-cpu", "gateway", "prometheus", "grafana"},
}


def reachable(services):
    """Each host:port that one service can name another by."""
    return {
        f"{host}:{port['target']}"
        for name, service in services.items()
        for host in [name, *(service["networks"]["default"] or {}).get("aliases", [])]
        for port in service["ports"]
    }


@pytest.mark.parametrize("profiles", PROFILES, ids=lambda each: "+".join(each) or "default")
def test_a_profile_starts_its_services_on_loopback(profiles):
    services = compose(*profiles)
    assert set(services) == PROFILES[profiles]

    ports = [port for service in services.values() for port in service["ports"]]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    assert len({port["published"] for port in ports}) == len(ports)
    assert {service["restart"] for service in services.values()} == {"unless-stopped"}


@pytest.mark.parametrize("device", ["gpu", "cpu"])
def test_services_find_each_other_and_their_files(device):
    services = compose(device, "monitoring")
    [scraped] = read_yaml(PROMETHEUS)["scrape_configs"][0]["static_configs"][0]["targets"]
    [source] = read_yaml(DEPLOY / "compose" / "grafana-datasource.yml")["datasources"]
    wanted = {parse(services["gateway"]["command"]).url, scraped, urlsplit(source["url"]).netloc}
    assert wanted <= reachable(services)

    mounts = [mount for service in services.values() for mount in service.get("volumes", [])]
    files = [Path(mount["source"]) for mount in mounts if mount["type"] == "bind"]
    assert files and [path for path in files if not path.is_file()] == []


@pytest.mark.parametrize(("device", "name"), [("gpu", "server"), ("cpu", "server-cpu")])
def test_the_server(device, name):
    server = compose(device, MODEL="owner/model", HF_TOKEN="secret")[name]
    options = parse(server["command"])
    assert options.model == ["owner/model"]
    assert server["environment"]["HF_TOKEN"] == "secret"
    assert options.drain_timeout < seconds(server["stop_grace_period"])
    assert int(server["shm_size"]) >= 1 << 30

    listening = {options.grpc_port, options.http_port, options.metrics_port}
    assert {port["target"] for port in server["ports"]} == listening
    check = parse(server["healthcheck"]["test"][1:])
    assert check.check and check.grpc_port == options.grpc_port

    [cache] = server["volumes"]
    assert cache["target"] == last(Path(server["build"]["dockerfile"]).name, "WORKDIR")


def test_only_the_gpu_server_reserves_gpus():
    [device] = compose()["server"]["deploy"]["resources"]["reservations"]["devices"]
    assert (device["driver"], device["capabilities"]) == ("nvidia", ["gpu"])
    assert "deploy" not in compose("cpu")["server-cpu"]


def test_the_gateway_has_time_to_finish_its_requests():
    gateway = compose()["gateway"]
    assert parse(gateway["command"]).shutdown_timeout < seconds(gateway["stop_grace_period"])


def test_the_gateway_keeps_its_database_in_a_volume_or_where_it_is_told():
    [volume] = [each for each in compose()["gateway"]["volumes"] if each.get("source")]
    assert f"XDG_DATA_HOME={volume['target']}" in last("Dockerfile.gateway", "ENV").split()
    told = {"TRITON_VLLM_DATABASE": "postgresql://db/llm"}
    assert told.items() <= compose(**told)["gateway"]["environment"].items()


def test_every_dockerfile_is_built():
    services = compose("gpu", "cpu").values()
    assert sorted(Path(each["build"]["dockerfile"]).name for each in services) == DOCKERFILES
