"""What a model learns from its own config and from those beside it."""

import pytest

from tests.backend.test_lifecycle import ENSEMBLE_CONFIG
from tests.support.models import Model
from tests.unit.backend.harness import until
from triton_vllm_server.config.placement import place
from triton_vllm_server.config.repository import may_be_a_step, read_configs
from triton_vllm_server.config.settings import SettingsError, read_settings

ANYWHERE = "instance_group [{ count: 1, kind: KIND_MODEL }]\n"
ENSEMBLE = 'platform: "ensemble" ensemble_scheduling { step [{ model_name: "model" }] }'


def listed(ids):
    return ANYWHERE + f'parameters {{ key: "GPU_DEVICE_IDS" value {{ string_value: "{ids}" }} }}'


def on_gpus(*gpus, count=1):
    return f"instance_group [{{ count: {count} kind: KIND_GPU gpus: {list(gpus)} }}]"


def placed(repository, *models, gpu=None):
    """The placement of the first of these pairs of a config and settings."""
    for number, (config, settings) in enumerate(models):
        Model({"model": "m"} | settings, config=config).write(repository / f"m{number}")
    config = dict(read_configs(repository))[repository / "m0"]
    return place(read_settings(repository / "m0" / "1"), config, gpu)


@pytest.mark.parametrize(
    ("config", "settings", "visible", "used"),
    [
        (ANYWHERE, {}, None, (0,)),
        (ANYWHERE, {"tensor_parallel_size": "2"}, None, (0, 1)),
        (ANYWHERE, {"tensor_parallel_size": 4, "nnodes": 2}, None, (0, 1)),
        (ANYWHERE, {"device_ids": [2, 3]}, None, (2, 3)),
        (ANYWHERE, {"device_ids": ["GPU-5a-1"]}, None, ("GPU-5a-1",)),
        (listed(" 3, 1"), {"tensor_parallel_size": 2}, (3, 1), (3, 1)),
        (listed("3,1"), {"device_ids": [1]}, (3, 1), (1,)),
    ],
)
def test_the_gpus_of_a_model(repository, config, settings, visible, used):
    placement = placed(repository, (config, settings))
    assert (placement.visible_gpus, placement.gpus, placement.engines) == (visible, used, 1)


@pytest.mark.parametrize("ids", ["0;1", "-1,0", "1,1", "zero", "0"])
def test_bad_gpu_device_ids_are_named(repository, ids):
    with pytest.raises(SettingsError, match=r"config\.pbtxt: GPU_DEVICE_IDS"):
        placed(repository, (listed(ids), {"tensor_parallel_size": 2}))


@pytest.mark.parametrize(
    ("neighbours", "engines"),
    [
        ([(listed("1"), {}), (ANYWHERE, {"device_ids": [2]}), (on_gpus(1, 2), {})], 1),
        ([(ANYWHERE, {}), (listed("1"), {})], 2),
        ([(on_gpus(0, 1, count=2), {})], 3),
        ([("", {})], 2),  # Triton puts an instance on every GPU
        ([(ANYWHERE, {"tensor_parallel_size": 2}), (ANYWHERE, {"stall_timeout": "bad"})], 2),
    ],
)
def test_the_engines_that_share_a_gpu(repository, neighbours, engines):
    assert placed(repository, (ANYWHERE, {}), *neighbours).engines_on_its_gpus == engines


def test_instances_of_one_model_share_their_gpu(repository):
    placement = placed(repository, (on_gpus(0, 1, count=2), {}), gpu=1)
    assert (placement.visible_gpus, placement.instances, placement.engines_on_its_gpus) == (
        (1,),
        4,
        2,
    )


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (ENSEMBLE, True),
        (ENSEMBLE_CONFIG.replace("vllm_model", "model"), True),
        ("ensemble_scheduling <step <model_name: # the writer\n 'mo' 'del'>>", True),
        (f'input [{{ name: "a" dims: [-1, 2] data_type: TYPE_STRING }}]\n{ENSEMBLE}', True),
        (f"# {ENSEMBLE}", False),
        (ENSEMBLE.replace('"model"', '"model2"'), False),
        ('parameters { key: "note" value { string_value: "model_name: \'model\'" } }', False),
        (ENSEMBLE[:-5], False),
        ('backend: "python"', True),
        ('backend: "onnxruntime"', False),
    ],
)
def test_pipelines_are_found_by_meaning(repository, config, expected):
    Model(None, model_py=None, config=config).write(repository / "pipeline")
    assert may_be_a_step("model", repository) == expected


async def test_an_ensemble_that_comes_later_gets_each_error_with_its_flag(load, repository):
    backend = await load()
    assert not (await backend.send(control="{}")).error_was_final
    Model(None, model_py=None, config=ENSEMBLE).write(repository / "pipeline")
    replies = []
    await until(lambda: replies.append(backend.send(control="{}")) or _any_final(replies))


def _any_final(replies):
    return any(reply.error_was_final for reply in replies)
