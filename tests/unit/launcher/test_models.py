"""From flags to a model repository."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from triton_vllm_server.launcher.console import LaunchError
from triton_vllm_server.launcher.models import plan_models, write_repository
from triton_vllm_server.launcher.options import parse


def settings(*flags):
    return {name: each.settings for name, each in plan_models(parse(flags)).items()}


@pytest.fixture
def adapter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sql").mkdir()
    (tmp_path / "sql" / "adapter_config.json").write_text("{}")
    return tmp_path / "sql"


def test_no_flags_mean_the_default_model():
    assert settings() == {"vllm_model": {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"}}


def test_one_model_is_vllm_model_and_several_take_their_own_names():
    assert settings("--model=org/a") == {"vllm_model": {"model": "org/a"}}
    assert settings("--model=org/a-1.5B", "--model=chat=org/b") == {
        "a-1.5B": {"model": "org/a-1.5B"},
        "chat": {"model": "org/b"},
    }


def test_relative_paths_are_taken_from_the_working_directory(adapter, tmp_path):
    (tmp_path / "lr=3").mkdir()
    flags = ["--model=lr=3", "--lora=query=sql", "--engine-arg=tokenizer=sql"]
    flags.append("--engine-arg=default_lora=sql")
    write_repository(plan_models(parse(flags)), tmp_path / "out")
    version = tmp_path / "out" / "vllm_model" / "1"
    assert json.loads((version / "model.json").read_text()) == {
        "model": str(tmp_path / "lr=3"),
        "tokenizer": str(adapter),
        "default_lora": "sql",
    }
    assert json.loads((version / "multi_lora.json").read_text()) == {"query": str(adapter)}


@pytest.mark.parametrize(
    ("argument", "key", "value"),
    [
        ("max-model-len=512", "max_model_len", 512),
        ("enforce_eager=false", "enforce_eager", False),
        ("dtype=bfloat16", "dtype", "bfloat16"),
        ('revision="123"', "revision", "123"),
        ('limit_mm_per_prompt={"image": 1}', "limit_mm_per_prompt", {"image": 1}),
        ("chat_template={% if a == b %}", "chat_template", "{% if a == b %}"),
        ("otlp_traces_endpoint=grpc://a:1", "otlp_traces_endpoint", "grpc://a:1"),
    ],
)
def test_an_engine_argument_is_json_or_text(argument, key, value):
    assert settings("--engine-arg", argument)["vllm_model"][key] == value


@given(st.recursive(st.booleans() | st.integers(-99, 99) | st.text(), st.lists, max_leaves=5))
def test_any_json_value_arrives_unchanged(value):
    assert settings(f"--engine-arg=key={json.dumps(value)}")["vllm_model"]["key"] == value


@given(
    st.sampled_from(["--model", "--lora", "--engine-arg"]), st.text(st.characters(min_codepoint=1))
)
def test_any_text_gives_safe_names_or_a_message(flag, text):
    try:
        names = settings("--model=first=org/a", f"{flag}={text}")
    except LaunchError:
        return
    assert all("/" not in name and not name.startswith(".") for name in names)


def test_a_setting_for_one_model_wins_over_one_for_all():
    both = settings("--model=o/a", "--model=o/b", "--engine-arg=b:seed=2", "--engine-arg=seed=1")
    assert (both["a"]["seed"], both["b"]["seed"]) == (1, 2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model=./nowhere"], "neither a folder, a file nor a Hugging Face id"),
        (["--model=x/a", "--model=y/a"], "two models are named a"),
        (["--model=../up=org/a"], "cannot be a model's name"),
        (["--engine-arg=dtype"], "takes NAME=VALUE"),
        (["--engine-arg=hf_overrides={a:1}"], "hf_overrides is not valid JSON"),
        (["--engine-arg=vllm_modle:seed=1"], "did you mean 'vllm_model'"),
        (["--lora=a=nowhere"], "has no adapter_config.json"),
        (["--lora=a=sql", "--lora=a=sql"], "two adapters are named 'a'"),
        (["--model=o/a", "--model=o/b", "--lora=x=sql"], "MODEL is one of a, b"),
    ],
)
def test_a_mistake_is_named(adapter, flags, message):
    with pytest.raises(LaunchError, match=message):
        settings(*flags)
