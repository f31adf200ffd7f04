"""The deployment files, as the real tools read them."""

import json
import os
from functools import cache

import yaml

from tests.deploy.tools import run, tool
from tests.support.runtime import ROOT

DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "chart"
ALERTS = CHART / "monitoring" / "alerts.yml"
DASHBOARD = CHART / "monitoring" / "dashboard.json"
ADAPTER = DEPLOY / "prometheus-adapter.yaml"
PROMETHEUS = DEPLOY / "compose" / "prometheus.yml"


def read_yaml(path):
    return yaml.safe_load(path.read_text())


@cache
def compose(*profiles, **variables):
    """The services that `up` would start, whatever this shell or a .env file has set."""
    flags = [f"--profile={profile}" for profile in profiles]
    command = [*tool("docker-compose"), f"--env-file={os.devnull}", *flags, "config"]
    environment = {"PATH": os.environ["PATH"], "HOME": os.environ["HOME"], **variables}
    done = run(*command, "--format=json", cwd=ROOT, env=environment)
    assert not done.stderr, f"docker-compose warns: {done.stderr}"
    return json.loads(done.stdout)["services"]


def helm(*arguments, values, check=True):
    return run(*tool("helm"), *arguments, "--values=-", input=json.dumps(values), check=check)


def render(values, release="llm"):
    """The chart's objects, by kind and name."""
    text = helm("template", release, CHART, "--namespace=serving", values=values).stdout
    documents = [each for each in yaml.safe_load_all(text) if each]
    objects = {(each["kind"], each["metadata"]["name"]): each for each in documents}
    assert len(objects) == len(documents), "two objects share a name"
    return objects
