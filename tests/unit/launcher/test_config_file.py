"""`--config`."""

import subprocess
from importlib.metadata import version

import pytest

from tests.support.runtime import command
from triton_vllm_gateway.cli import main as gateway_main
from triton_vllm_server.launcher.models import plan_models
from triton_vllm_server.launcher.options import parse

TEXT = """\
# A team's server
on_demand = true
cache-dir = "cache"
triton-args = ["--log-verbose=1"]

[model]
chat = "org/chat"
local = "weights"

[lora]
"chat:sql" = "sql"

[engine-arg]
seed = 3

[engine-arg.chat]
limit_mm_per_prompt = { image = 1 }

[gateway]
grpc-port = 9001
alias = { gpt = "chat" }
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "weights").mkdir()
    (tmp_path / "sql").mkdir()
    (tmp_path / "sql" / "adapter_config.json").touch()
    (tmp_path / "server.toml").write_text(TEXT)
    return tmp_path / "server.toml"


@pytest.mark.parametrize(
    "saved", [TEXT, "\ufeff" + TEXT.replace("\n", "\r\n")], ids=["clean", "Notepad"]
)
def test_its_keys_are_the_flags_and_its_paths_start_beside_it(file, saved):
    file.write_bytes(saved.encode())
    options = parse(["--config", str(file)])
    assert (options.on_demand, options.cache_dir) == (True, file.parent / "cache")
    assert (options.gateway_port, options.gateway_grpc_port) == (9000, 9001)
    assert options.triton_args == ["--log-verbose=1"]
    chat, local = plan_models(options).values()
    assert chat.settings == {"model": "org/chat", "seed": 3, "limit_mm_per_prompt": {"image": 1}}
    assert chat.adapters == {"sql": str(file.parent / "sql")}
    assert local.settings == {"model": str(file.parent / "weights"), "seed": 3}


def test_flags_win(file):
    flags = ["--model", "org/other", "--gateway-grpc-port=off", "--gateway-port", "1", "--", "-x"]
    options = parse([f"--config={file}", *flags])
    assert (options.model, options.triton_args) == (["org/other"], ["-x"])
    assert (options.gateway_port, options.gateway_grpc_port) == (1, None)


@pytest.mark.parametrize(
    ("main", "right", "wrong", "words"),
    [
        (
            parse,
            "on_demand",
            "on_demmand",
            "line 2: there is no setting 'on_demmand'; did you mean 'on-demand'",
        ),
        (parse, "= true", '= "yes"', "line 2: on_demand: it must be true or false"),
        (parse, '"cache"', "[1, 2]", "line 3: cache-dir: it takes one FOLDER"),
        (parse, "[lora]", "[loras]", "line 10: there is no setting 'loras'"),
        (parse, "9001", "90010", "line 20: grpc-port: it must be an integer from 0 to 65535"),
        (parse, '"sql"', "sql", "line 11"),
        (parse, "seed = 3", "seed = 2020-01-01", "line 13: engine-arg"),
        (gateway_main, "alias", "aliases", "line 21: there is no setting 'aliases'"),
        (gateway_main, "grpc-port = 9001", "workers = 0", "line 20: workers: it must be"),
    ],
)
def test_a_mistake_is_named_with_its_line(file, capsys, main, right, wrong, words):
    file.write_text(TEXT.replace(right, wrong))
    with pytest.raises(SystemExit, match="2"):
        main(["--config", str(file)])
    assert words in (said := capsys.readouterr().err) and "server.toml" in said


def test_a_file_that_cannot_be_read_is_named(file, capsys):
    file.write_text(TEXT, "utf-16")
    for path, words in ((file, "not UTF-8"), (file.with_name("none"), "No such file")):
        with pytest.raises(SystemExit):
            parse(["--config", str(path)])
        assert words in capsys.readouterr().err


@pytest.mark.parametrize("name", ["llm-server", "llm-client", "llm-gateway"])
def test_each_command_tells_its_version(name):
    assert (
        subprocess.check_output([command(name), "--version"], text=True)
        == version("triton-vllm") + "\n"
    )
