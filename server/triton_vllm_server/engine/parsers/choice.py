"""Fills in the parser settings that `model.json` leaves out."""

import contextlib
import logging
from argparse import Namespace
from collections.abc import Mapping
from typing import Any, Final

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.reasoning import ReasoningParserManager
from vllm.renderers.hf import resolve_chat_template
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.tool_parsers import ToolParserManager
from vllm.utils.mistral import is_mistral_tokenizer

from triton_vllm_server.engine import internals
from triton_vllm_server.engine.parsers.families import recognise
from triton_vllm_server.engine.parsers.generic import GENERIC, PARSER
from triton_vllm_server.engine.tasks import tasks_of

_log = logging.getLogger(__name__)

_CHAT: Final = [{"role": "user", "content": "Hello"}]


def choose_parsers(args: Namespace, given: Mapping[str, Any]) -> None:
    model = AsyncEngineArgs.from_cli_args(args).create_model_config()
    if "generate" not in tasks_of(model) or model.skip_tokenizer_init:
        return
    tokenizer = cached_tokenizer_from_config(model)
    tools, reasoning = _recognise(args, model, tokenizer)
    if "reasoning_parser" not in given and not args.structured_outputs_config.reasoning_parser:
        is_usable = _works(ReasoningParserManager.get_reasoning_parser, reasoning, tokenizer)
        args.reasoning_parser = reasoning if is_usable else ""
    if "tool_call_parser" not in given:
        args.tool_call_parser = tools
    is_usable = _works(ToolParserManager.get_tool_parser, args.tool_call_parser, tokenizer)
    if not is_usable:
        ToolParserManager.register_lazy_module(GENERIC, *PARSER)
        args.tool_call_parser = GENERIC
    args.refuses_auto = "enable_auto_tool_choice" in given and not args.enable_auto_tool_choice
    args.enable_auto_tool_choice = True  # without which vLLM uses no tool parser at all
    _log.info(
        "tool_call_parser: %s; reasoning_parser: %s",
        args.tool_call_parser,
        args.reasoning_parser or args.structured_outputs_config.reasoning_parser or "none",
    )


def _recognise(args: Namespace, model: Any, tokenizer: Any) -> tuple[str | None, str | None]:
    if is_mistral_tokenizer(tokenizer):  # which has code for a template
        return "mistral", "mistral" if "[THINK]" in tokenizer.get_vocab() else None
    template, prompt = "", ""
    with contextlib.suppress(Exception):  # a template that fails is reported to its first chat
        named = internals.find("load_chat_template")(args.chat_template)
        template = resolve_chat_template(tokenizer, named, [], model_config=model) or ""
        prompt = tokenizer.apply_chat_template(
            _CHAT, chat_template=template, tokenize=False, add_generation_prompt=True
        )
    return recognise(template, model.hf_config.model_type, prompt)


def _works(find_parser: Any, name: str | None, tokenizer: Any) -> bool:
    """One that does not would fail every parsed chat, with tools or without."""
    if not name:
        return False
    try:
        find_parser(name)(tokenizer)
    except Exception as error:
        _log.warning("the parser %s does not fit this model, and is not used: %s", name, error)
        return False
    return True
