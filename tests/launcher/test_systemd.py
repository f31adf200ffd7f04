"""The systemd unit's own command, with the file that comes with it."""

import os
import re
import shlex
import socket
import subprocess

import httpx

from tests.support import weights
from tests.support.keys import add_key, bearer
from tests.support.runtime import ROOT, command
from triton_vllm_client import SyncClient


def test_it_tells_when_it_is_ready_and_takes_an_adapter_with_nothing_set(tmp_path, reference):
    unit = dict(
        re.findall(r"(?m)^(\w+)=(.*)", (ROOT / "deploy" / "llm-server.service").read_text())
    )
    program, flag, _ = shlex.split(unit["ExecStart"])
    assert unit["Type"] == "notify"
    ports = [f"--{name}-port=0" for name in ("grpc", "http", "metrics", "gateway", "gateway-grpc")]
    line = [command(os.path.basename(program)), flag, ROOT / "deploy" / "server.toml", *ports]
    key = add_key(database := tmp_path / "db", "root", "--admin")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(address := str(tmp_path / "notify"))
        systemd.settimeout(500)
        env = os.environ | {
            "NOTIFY_SOCKET": address,
            "XDG_DATA_HOME": str(tmp_path),
            "TRITON_VLLM_API_KEY": key,
        }
        env["TRITON_VLLM_DATABASE"] = str(database)
        with subprocess.Popen(
            [*line, "--engine-arg=dtype=float32"], env=env, stdout=subprocess.PIPE, text=True
        ) as server:
            try:
                assert systemd.recv(99) == b"READY=1"
                places = dict(re.findall(r"(\S+)=(\S+)", server.stdout.readline()))
                url = f"http://{places['gateway']}"
                cards = httpx.get(f"{url}/v1/models", headers=bearer(key), trust_env=False).json()
                assert {card["id"] for card in cards["data"]} == {"vllm_model", "chat"}
                adding = ["adapters", "add", "tuned", weights.adapter("alpha"), "--gateway", url]
                subprocess.run([command("llm-gateway"), *adding], env=env, check=True)
                with SyncClient(places["gateway-grpc"], model="tuned", api_key=key) as client:
                    text = client.generate("One, two,", temperature=0, max_tokens=8).text
                assert text == reference.text("One, two,", 8, lora="alpha")
            finally:
                server.terminate()
            assert systemd.recv(99) == b"STOPPING=1"
        assert server.returncode == 0
