"""The request decoder and the settings reader, without a server."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings

from tests.backend.strategies import samplings, tensor_inputs
from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.requests import Generate
from triton_vllm_protocol.sampling import check_sampling
from triton_vllm_protocol.tensors import OUTPUTS
from triton_vllm_protocol.wire.plain_request import read_plain_request
from triton_vllm_server.backend.lifecycle.checks import check_request
from triton_vllm_server.config import machine
from triton_vllm_server.config.settings import Settings, SettingsError, read_settings
from triton_vllm_server.engine.interface import EngineFacts

SETTINGS = Settings(folder=Path(), engine_args={})
# What vLLM's SamplingParams declares, written out apart from the checker's own table.
TYPES = {
    int: "n top_k seed max_tokens min_tokens logprobs prompt_logprobs thinking_token_budget "
    "stream_interval truncate_prompt_tokens priority",
    float: "temperature top_p min_p presence_penalty frequency_penalty repetition_penalty "
    "length_penalty",
    bool: "include_stop_str_in_output ignore_eos detokenize skip_special_tokens use_beam_search "
    "spaces_between_special_tokens skip_reading_prefix_cache add_special_tokens",
    str: "cache_salt lora_name truncation_side",
    list: "stop stop_token_ids logprob_token_ids allowed_token_ids bad_words",
    dict: "logit_bias structured_outputs repetition_detection",
}
TYPE_OF = {name: kind for kind, names in TYPES.items() for name in names.split()}


def assert_typed(fields):
    for name, value in fields.items():
        assert type(value) is TYPE_OF[name] or (name, value) == ("max_tokens", None)


@settings(max_examples=600)
@given(samplings)
def test_sampling_is_exactly_typed_or_refused_by_name(sampling):
    try:
        fields = check_sampling(sampling)
    except InvalidArgumentError as error:
        assert any(name in error.message for name in sampling)
    else:
        assert_typed(fields)
        assert check_sampling(fields) == fields


@settings(max_examples=600)
@given(tensor_inputs)
def test_any_tensors_give_a_typed_request_or_a_coded_error(inputs):
    task = "embed" if "embedding_request" in inputs else "generate"
    try:
        request = read_plain_request(inputs, "{}", OUTPUTS, SETTINGS).request
        check_request(request, SETTINGS, EngineFacts(task, "model", 2048, True, True))
    except InvalidArgumentError as error:
        assert 0 < len(error.message) < 1000
    else:
        if isinstance(request, Generate):
            assert_typed(request.sampling)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_settings_split_into_ours_and_vllms(tmp_path, encoding):
    values = {"model": "m", "disable_log_requests": "false", "max_num_queued_reqs": None, "seed": 1}
    (tmp_path / "model.json").write_text(json.dumps(values), encoding)
    read = read_settings(tmp_path)
    assert read.engine_args == {"model": "m", "seed": 1}
    assert (read.enable_log_requests, read.max_num_queued_reqs) == (True, 0)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('{"model": "m",\n}', "not valid JSON.*line 2"),
        ("[]", "must hold a JSON object"),
        ("{}", 'needs "model"'),
        ('{"model": "m", "stall_timeout": "soon"}', "stall_timeout must be a number"),
    ],
)
def test_bad_settings_name_the_fault(tmp_path, text, complaint):
    (tmp_path / "model.json").write_text(text)
    with pytest.raises(SettingsError, match=f"model.json.*{complaint}"):
        read_settings(tmp_path)


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "50000 100000", "memory.max": "1000000"},
        {
            "cpu/cpu.cfs_quota_us": "50000",
            "cpu/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "1000000",
        },
    ],
    ids=["cgroup v2", "cgroup v1"],
)
def test_container_limits_bound_the_machine(tmp_path, files):
    unlimited = machine.usable_memory(tmp_path)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert machine.usable_cores(tmp_path) == 1
    assert machine.usable_memory(tmp_path) == 1_000_000 < unlimited


@pytest.mark.parametrize(
    "inputs",
    [
        {"embedding_request": [b'{"input": "a", "lora_name": "x", "truncate_prompt_tokens": 9}']},
        {
            "embedding_request": [b'{"input": "a"}'],
            "sampling_parameters": [b'{"lora_name": "x", "truncate_prompt_tokens": "9", "n": 1}'],
        },
    ],
)
def test_an_embedding_keeps_its_adapter_and_truncation(inputs):
    request = read_plain_request(inputs, "", OUTPUTS, SETTINGS).request
    assert check_sampling(request.sampling) == {"lora_name": "x", "truncate_prompt_tokens": 9}
