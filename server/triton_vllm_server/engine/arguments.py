"""Turns `model.json` into `vllm serve`'s arguments."""

import argparse
import dataclasses
import json
import logging
import os
from collections.abc import Mapping
from typing import Any

from vllm.config import SpeculativeConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager
from vllm.utils.argparse_utils import FlexibleArgumentParser

from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.values import boolean, brief, suggest
from triton_vllm_server.config import adapter_files
from triton_vllm_server.config.peft_config import LORA_RANKS
from triton_vllm_server.config.placement import Placement
from triton_vllm_server.config.planner import Room, main_memory_for
from triton_vllm_server.config.settings import READERS, Settings, SettingsError
from triton_vllm_server.engine import internals
from triton_vllm_server.engine.checkpoint.any_encoder import choose_any_encoder
from triton_vllm_server.engine.checkpoint.lora_modules import WORKER_EXTENSION
from triton_vllm_server.engine.checkpoint.quantized.choice import choose_unpacking
from triton_vllm_server.engine.checkpoint.quantized.grids import stored_quantization
from triton_vllm_server.engine.cpu.defaults import apply_cpu_defaults
from triton_vllm_server.engine.memory import room_of
from triton_vllm_server.engine.scheduling.speculation import FOR_VLLMS_RUNNER, SPECULATION

_log = logging.getLogger(__name__)

_FOR_RENDERING = {
    *("chat_template", "chat_template_content_format", "default_chat_template_kwargs"),
    *("trust_request_chat_template", "enable_auto_tool_choice", "tool_call_parser"),
    *("tool_parser_plugin", "tool_strict_level", "exclude_tools_when_tool_choice_none"),
}
_PATH_KEYS = ("model", "tokenizer", "chat_template", "tool_parser_plugin")
_COMMA_SEPARATED = ("device_ids",)  # lists that `vllm serve` takes as one word
_REFUSED = {
    "lora_modules": f"list adapters in {adapter_files.TABLE}",
    "tool_server": "the backend calls no outside tools",
}
# Even a lone engine listens for peers, on whatever address the host's name has.
_LOOPBACK_ONLY = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_GPU_8_BITS = "fp8_per_tensor"  # vLLM quantizes so as it loads
_LORA_SLOTS = range(4, 9)


def build_arguments(
    settings: Settings, placement: Placement, gpu_bytes: int = 0
) -> tuple[argparse.Namespace, Room]:
    """`gpu_bytes` are those of a card that need not be there."""
    given = dict(settings.engine_args)
    for key in _PATH_KEYS:
        if isinstance(given.get(key), str) and os.path.exists(settings.folder / given[key]):
            given[key] = str(settings.folder / given[key])
    args = _parse(_lora_defaults(settings) | given)
    choose_unpacking(args, given, is_cpu=current_platform.is_cpu() and not gpu_bytes)
    choose_any_encoder(args)
    if args.enable_lora:
        args.worker_extension_cls = args.worker_extension_cls or WORKER_EXTENSION
    # vLLM reads an empty list as "any host"; no host is named "/".
    args.allowed_media_domains = args.allowed_media_domains or ["/"]
    _check_parallelism(args, placement)
    if not spans_machines(args):
        for name, value in _LOOPBACK_ONLY.items():
            os.environ.setdefault(name, value)
    if settings.weight_bits:
        _check_quantizable(args)
    if not (room := room_of(settings, placement, args, gpu_bytes)).is_gpu:
        apply_cpu_defaults(args, given, main_memory_for(room), settings.weight_bits)
    elif settings.weight_bits == 4:
        raise SettingsError(
            "model.json: weight_bits 4 is for a CPU; on a GPU, use 8 or a checkpoint in AWQ or GPTQ"
        )
    elif gpu_bytes:  # a CPU's build would refuse the quantization, and choose another precision
        args.dtype = given.get("dtype", "bfloat16")
    elif settings.weight_bits:
        args.quantization = _GPU_8_BITS
    _choose_speculation(args, settings.speculation)
    return args, room


def _choose_speculation(args: argparse.Namespace, is_wanted: bool | None) -> None:
    """Where our own step runs a model, drafts cost nothing until they pay."""
    if own := next(filter(vars(args).get, ("speculative_config", "scheduler_cls")), None):
        if is_wanted:
            raise SettingsError(f"model.json: speculation cannot go with a {own} of your own")
    elif is_wanted or (is_wanted is None and current_platform.is_cpu()):
        args.additional_config = {**args.additional_config, SPECULATION: True}
        if is_wanted and not current_platform.is_cpu():
            if "custom_class" not in str(SpeculativeConfig.__annotations__["method"]):
                raise SettingsError(
                    "model.json: speculation on a GPU needs a vLLM that takes others' drafts, such "
                    'as 0.32; with this one, set "speculative_config": {"method": "ngram", ...}'
                )
            args.speculative_config, args.async_scheduling = dict(FOR_VLLMS_RUNNER), False


def spans_machines(args: argparse.Namespace) -> bool:
    local_replicas = args.data_parallel_size_local
    return bool(
        args.nnodes > 1
        or _uses_ray(args)
        or (local_replicas is not None and local_replicas < args.data_parallel_size)
    )


def _uses_ray(args: argparse.Namespace) -> bool:
    return "ray" in (args.distributed_executor_backend, args.data_parallel_backend)


def _check_quantizable(args: argparse.Namespace) -> None:
    model = AsyncEngineArgs.from_cli_args(args).create_model_config()
    stored = stored_quantization(model)
    if method := model.quantization or (stored.get("bits") and stored["quant_method"]):
        raise SettingsError(f"model.json: weight_bits: the model is quantized already, by {method}")


def _lora_defaults(settings: Settings) -> dict[str, Any]:
    """Room for the listed adapters, and for a few more, to run in one batch."""
    ranks = adapter_files.listed_ranks(settings)
    highest = max([settings.least_lora_rank, *(rank for rank in ranks if rank <= LORA_RANKS[-1])])
    slots = min(max(len(ranks), _LORA_SLOTS[0]), _LORA_SLOTS[-1])
    in_memory = settings.engine_args.get("max_cpu_loras")
    return {
        "enable_lora": bool(highest) or (settings.folder / adapter_files.TABLE).exists(),
        "max_loras": min(slots, in_memory) if isinstance(in_memory, int) else slots,
        "max_lora_rank": next(rank for rank in LORA_RANKS if rank >= highest),
    }


def _parse(values: Mapping[str, Any]) -> argparse.Namespace:
    parser = internals.find("make_arg_parser")(FlexibleArgumentParser())
    parser.exit_on_error = False
    # Not the rest of `vllm serve`'s flags: an `api_key` or a `host` here would guard nothing.
    known = {
        field.name
        for group in (AsyncEngineArgs, internals.find("BaseFrontendArgs"))
        for field in dataclasses.fields(group)
    }
    actions = {action.dest: action for action in parser._actions if action.dest in known}
    for_handlers = {each.name for each in dataclasses.fields(internals.find("BaseFrontendArgs"))}
    if idle := values.keys() & (for_handlers - _FOR_RENDERING | {"max_num_queued_tokens"}):
        _log.warning("model.json: %s is for `vllm serve`, and does nothing here", ", ".join(idle))
    args = argparse.Namespace()
    for key, value in values.items():
        if key in _REFUSED:
            raise SettingsError(f"model.json: {key} is not supported: {_REFUSED[key]}")
        if key not in actions:
            hint = suggest(key, [*actions, *READERS])
            raise SettingsError(f"model.json: unknown key {brief(key)}{hint}")
        try:
            _assign(parser, actions[key], value, args)
        except argparse.ArgumentError as error:
            raise SettingsError(f"model.json: {key}: {error.message}") from None
        except InvalidArgumentError as error:
            raise SettingsError(f"model.json: {error.message}") from None
    _validate(args)
    return args


def _assign(
    parser: argparse.ArgumentParser, action: argparse.Action, value: Any, args: argparse.Namespace
) -> None:
    def read(each: Any) -> Any:
        # argparse's own method: vLLM's rewrites values that look like flags or dotted keys.
        argparse.ArgumentParser.parse_known_args(parser, _words(action, each), args)
        return getattr(args, action.dest)

    if isinstance(value, list) and (action.nargs in ("+", "*") or action.dest in _COMMA_SEPARATED):
        # One at a time, or an item that starts with a dash would be read as a flag.
        items = [item for each in value for item in read(each)]
        setattr(args, action.dest, items if items or action.default else action.default)
    else:
        read(value)


def _words(action: argparse.Action, value: Any) -> list[str]:
    flag = "--" + action.dest.replace("_", "-")
    if action.nargs == 0:
        if boolean(action.dest, value):
            return [flag]
        return [word for word in action.option_strings if word.startswith("--no-")][:1]
    if action.nargs == "?" and isinstance(value, bool):
        return [flag] if value else []
    if isinstance(value, list):
        raise InvalidArgumentError(f"{action.dest} cannot be {brief(value)}")
    return [f"{flag}={value if isinstance(value, str) else json.dumps(value)}"]


def _validate(args: argparse.Namespace) -> None:
    if args.tool_parser_plugin:
        ToolParserManager.import_tool_parser(args.tool_parser_plugin)
    if args.reasoning_parser_plugin:
        ReasoningParserManager.import_reasoning_parser(args.reasoning_parser_plugin)
    try:
        internals.find("validate_parsed_serve_args")(args)
        internals.find("validate_api_server_args")(args)
    except (KeyError, TypeError, ValueError) as error:
        raise SettingsError(f"model.json: {error}") from None


def _check_parallelism(args: argparse.Namespace, placement: Placement) -> None:
    if _uses_ray(args) and current_platform.is_cpu():
        raise SettingsError('model.json: Ray needs GPUs; on a CPU use the "mp" executor')
    workers = args.tensor_parallel_size * args.pipeline_parallel_size * args.data_parallel_size
    if workers > 1 and not placement.may_spread:
        raise SettingsError(
            f"model.json spreads the model over {workers} devices, so config.pbtxt needs "
            "instance_group [{ count: 1, kind: KIND_MODEL }]"
        )
