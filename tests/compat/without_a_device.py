"""Runs in a runtime's Python, and fails if the backend cannot use its vLLM. Takes a model."""

import asyncio
import dataclasses
import runpy
import sys
import tempfile
import typing
from pathlib import Path
from unittest import TestCase, mock

from triton_vllm_protocol.requests import Chat, Generate
from triton_vllm_server.config.placement import Placement
from triton_vllm_server.config.settings import Settings, SettingsError

runpy.run_module("triton_vllm_server.engine.check", run_name="__main__")

from vllm.engine.arg_utils import AsyncEngineArgs  # noqa: E402
from vllm.platforms import current_platform  # noqa: E402
from vllm.v1.engine import async_llm  # noqa: E402

from triton_vllm_server.engine import arguments  # noqa: E402
from triton_vllm_server.engine.offload.work import working_for  # noqa: E402
from triton_vllm_server.engine.prompts.rendering import Renderer  # noqa: E402
from triton_vllm_server.engine.stats import Stats  # noqa: E402
from triton_vllm_server.engine.vllm_engine import VllmEngine  # noqa: E402

expect = TestCase()


def settings(**values):
    return Settings(folder=Path.cwd(), engine_args={"model": sys.argv[1], **values})


def parsed(**values):
    return vars(arguments._parse(values))


def item_type(hint):
    """What the list holds, if `hint` allows one."""
    for option in (hint, *typing.get_args(hint)):
        if typing.get_origin(option) in (list, set, tuple):
            return typing.get_args(option)[0]
    return None


def check_every_list_argument():
    lists = {}
    for field in dataclasses.fields(AsyncEngineArgs):
        if kind := item_type(field.type):
            if typing.get_origin(kind) is typing.Literal:
                lists[field.name] = list(typing.get_args(kind)[:2])
            else:
                is_number = int in (kind, *typing.get_args(kind))
                lists[field.name] = [0, 1] if is_number else ["a", "--trust-remote-code"]
    assert {"device_ids", "ignore_patterns", "cudagraph_capture_sizes"} <= lists.keys()
    got = parsed(**lists)
    expect.assertEqual({name: got[name] for name in lists}, lists)
    assert not got["trust_remote_code"]
    got = parsed(ignore_patterns=[], lora_target_modules=[], device_ids=["GPU-5e1f", 2])
    expect.assertEqual((got["ignore_patterns"], got["lora_target_modules"]), ([], None))
    expect.assertEqual(got["device_ids"], ["GPU-5e1f", 2])
    for key, value in {"tokenizer": ["a"], "ignore_patterns": [["a"]], "device_ids": [[0]]}.items():
        with expect.assertRaisesRegex(SettingsError, f"{key} cannot be"):
            parsed(**{key: value})


async def build_all_but_the_engine_core():
    engine = VllmEngine(settings(), Placement(), Stats(), Path(tempfile.mkdtemp()))
    # A GPU build is only told that it is on a CPU, and lacks the kernels that this step demands.
    with mock.patch.object(type(current_platform), "check_and_update_config"):
        assert (await engine.describe()).task == "generate"
    args, config = engine._args, engine._config
    core = mock.AsyncMock(engine_ranks_managed=[0], shutdown=mock.Mock())
    core.get_supported_tasks_async.return_value = ("generate",)
    with mock.patch.object(async_llm.EngineCoreClient, "make_async_mp_client", return_value=core):
        llm = async_llm.AsyncLLM.from_vllm_config(config)
    llm.output_handler.cancel()
    renderer = Renderer(llm, args, settings())
    chat = Chat([{"role": "user", "content": "Hello"}], parse=True)
    with working_for("caller", 0):
        (prompt,) = await renderer.render(Generate([chat], echo=True), None)
    expect.assertIn("Hello", prompt.text)

    args.chat_template, args.default_chat_template_kwargs = "{{ mark }}!", {"mark": "Own"}
    for chat.parse in (True, False):
        with working_for("caller", 0):
            (prompt,) = await Renderer(llm, args, settings()).render(
                Generate([chat], echo=True), None
            )
        expect.assertIn("Own!", prompt.text)


check_every_list_argument()
asyncio.run(build_all_but_the_engine_core())
