"""Renders texts, token ids and chats by vLLM's renderer, which knows the model families."""

import contextlib
import dataclasses
import functools
import inspect
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any, Final

from vllm.exceptions import VLLMClientError
from vllm.renderers.online_renderer import OnlineRenderer

from triton_vllm_protocol.requests import Chat, Generate, Prompt, Request, Tokenize
from triton_vllm_server.config.settings import Settings
from triton_vllm_server.engine import internals
from triton_vllm_server.engine.errors import refusal_of
from triton_vllm_server.engine.generation.limits import check_token_ids
from triton_vllm_server.engine.offload.work import (
    in_thread,
    is_heavy,
    stop_if_unwanted,
    with_own_loop,
)
from triton_vllm_server.engine.parsers.generic import GENERIC, with_calls_as_text, with_tools_told
from triton_vllm_server.engine.parsers.parsing import Parsing
from triton_vllm_server.engine.patches.long_prompts import tokenize_in_pieces
from triton_vllm_server.engine.patches.renderer_threads import share_renderer_threads
from triton_vllm_server.engine.patches.unsplit_pictures import count_unsplit_pictures
from triton_vllm_server.engine.prompts.chat_request import (
    ADJUSTED,
    chat_request,
    with_one_system_message,
)
from triton_vllm_server.engine.prompts.media import Media
from triton_vllm_server.engine.prompts.pictures import decode_pictures
from triton_vllm_server.engine.tasks import tasks_of

_PLAIN_CHAT_TEMPLATE: Final = (
    "{{ bos_token or '' }}"
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}: {{ message['content'] }}{{ '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
_PLACEHOLDER_HINT: Final = (
    "; the text needs the model's marker for each image, or send messages instead"
)
_TOKENIZING: Final = frozenset({"add_special_tokens", "truncate_prompt_tokens", "truncation_side"})
_FEW_MESSAGES: Final = 1024


@dataclasses.dataclass(slots=True)
class Rendered:
    input: dict[str, Any]  # for the core
    text: str = ""  # if the request asks for an echo
    sampling: dict[str, Any] = dataclasses.field(default_factory=dict)  # that its parser needs
    parsing: Callable[[], Parsing | None] = lambda: None  # makes one for a choice
    reasoning: dict[str, Any] = dataclasses.field(default_factory=dict)  # for the core's request

    @property
    def token_ids(self) -> list[int]:
        token_ids: list[int] = self.input["prompt_token_ids"]
        return token_ids

    def tell_of_reasoning(self, request: Any) -> None:
        for name, value in self.reasoning.items():
            setattr(request, name, value)


class Renderer:
    def __init__(self, llm: Any, args: Namespace, settings: Settings) -> None:
        self._llm, self._args, self._settings = llm, args, settings
        self._renderer, model = llm.renderer, llm.model_config
        has_template = getattr(llm.renderer.tokenizer, "chat_template", True)
        # vLLM would write a reranker's query and document as a chat, and spoil its scores.
        needs_none = model.is_multimodal_model or "rerank" in tasks_of(model)
        fallback = None if has_template or needs_none else _PLAIN_CHAT_TEMPLATE
        self.template = internals.find("load_chat_template")(args.chat_template or fallback)
        options = vars(args) | {
            "request_logger": None,
            "chat_template": self.template,
            "trust_request_chat_template": True,  # `chat_request` checks; adapters bring their own
            "enable_auto_tools": args.enable_auto_tool_choice,
            "tool_parser": args.tool_call_parser,
            "reasoning_parser": args.structured_outputs_config.reasoning_parser,
        }
        known = options.keys() & inspect.signature(OnlineRenderer).parameters.keys()
        self._online = OnlineRenderer(
            model, llm.renderer, **{name: options[name] for name in known}
        )
        self._keeps_template = hasattr(OnlineRenderer, "chat_template_config")
        if self._keeps_template:  # from vLLM 0.36, the renderer itself does
            kind = internals.find("ChatTemplateConfig")
            known = options.keys() & inspect.signature(kind).parameters.keys()
            llm.renderer.set_chat_template_config(kind(**{name: options[name] for name in known}))
        self.threads = share_renderer_threads(llm.renderer)
        tokenize_in_pieces(llm.renderer)
        if model.hf_config.model_type in ("idefics3", "smolvlm"):
            count_unsplit_pictures()

    @property
    def template_text(self) -> object:
        return self.template or getattr(self._renderer.tokenizer, "chat_template", None)

    def media(self) -> Media:
        return Media(self._args, self._settings)

    async def render(self, request: Request, template: str | None, **limits: Any) -> list[Rendered]:
        """`template` is the adapter's own. `limits` are of vLLM's `TokenizeParams`."""
        if isinstance(request.prompts[0], Chat):
            rendered = await self._chats(request, template, limits)
        elif isinstance(request, Generate) and request.images:
            pictures = await decode_pictures(request.images, self._settings)
            shown = self._plain(request.prompts[0]) | {"multi_modal_data": {"image": pictures}}
            with refusing("the prompt", has_media=True, hint=_PLACEHOLDER_HINT):
                params = self.tokenizing(request, limits)
                rendered = list(
                    map(Rendered, await self._renderer.render_cmpl_async([shown], params))
                )
        else:
            rendered = await self.threads.run(self._texts, request, limits)
        for prompt, each in zip(request.prompts, rendered, strict=True):
            if "cache_salt" in request.sampling:
                each.input["cache_salt"] = request.sampling["cache_salt"]
            # With a reasoning parser, vLLM holds a grammar back until the thinking ends. One that
            # we chose must not do that to an answer which nothing parses.
            if not each.reasoning and "reasoning_parser" not in self._settings.engine_args:
                each.reasoning = {"reasoning_ended": True}
            if getattr(request, "echo", False):
                text = prompt if isinstance(prompt, str) else each.input.get("prompt")
                decode = self._renderer.get_tokenizer().decode
                each.text = text or await self.threads.run(decode, each.token_ids)
        return rendered

    def tokenizing(self, request: Request, limits: dict[str, Any]) -> Any:
        sampling, params = request.sampling, self._renderer.default_cmpl_tok_params
        options = {name: sampling[name] for name in sampling.keys() & _TOKENIZING} | limits
        if isinstance(request.prompts[0], Chat) and request.task != "rerank":
            params = self._renderer.default_chat_tok_params
            options.setdefault("add_special_tokens", False)  # the template writes the BOS
        if isinstance(request, Generate):
            if request.must_fit and (length := sampling.get("max_tokens")):
                options |= {"max_output_tokens": length, "max_output_tokens_param": "max_tokens"}
            elif options.get("truncate_prompt_tokens") == -1:
                options["max_output_tokens"] = 1
        return dataclasses.replace(params, **options) if options else params

    def _texts(self, request: Request, limits: dict[str, Any]) -> list[Rendered]:
        rendered = list[Rendered]()
        with refusing("the prompt"):
            params = self.tokenizing(request, limits)
            for prompt in request.prompts:
                stop_if_unwanted()
                rendered += map(Rendered, self._renderer.render_cmpl([self._plain(prompt)], params))
        return rendered

    def _plain(self, prompt: Prompt) -> dict[str, Any]:
        if not isinstance(prompt, list):
            return {"prompt": prompt}
        check_token_ids(self._llm, "the prompt's token ids", prompt)
        return {"prompt_token_ids": prompt}

    async def _chats(self, request: Any, template: str | None, limits: Any) -> list[Rendered]:
        media, images = self.media(), getattr(request, "images", [])

        def prepare() -> list[Any]:
            prepared = []
            for chat in request.prompts:
                asked = chat_request(
                    chat, request.sampling, self._args, isinstance(request, Generate)
                )
                asked.messages = media.rebuilt(chat.messages, images)
                asked.tokenizing = self.tokenizing(request, limits)
                if "chat_template" not in self._settings.engine_args:
                    asked.chat_template = asked.chat_template or template
                if self._args.tool_call_parser == GENERIC and chat.tool_choice != "none":
                    asked.messages = with_calls_as_text(asked.messages)
                    if chat.tools:
                        own = asked.chat_template or self.template_text
                        asked.messages = with_tools_told(asked.messages, chat.tools, own)
                prepared.append(asked)
            return prepared

        async def render() -> list[Rendered]:
            pairs = zip(request.prompts, prepared, strict=True)
            return [await self._chat(*pair, isinstance(request, Tokenize)) for pair in pairs]

        with refusing("messages", has_media=self._llm.model_config.is_multimodal_model):
            prepared = await in_thread(prepare) if is_heavy() else prepare()
            await media.decode()
            # Media are best rendered in order, and vLLM's HTTP client belongs to this loop.
            messages = sum(len(each.messages) for each in prepared)
            is_long = not media.count or messages > _FEW_MESSAGES
            if is_heavy() and is_long and not media.must_be_fetched:
                return await with_own_loop(render)
            return await render()

    async def _chat(self, chat: Chat, asked: Any, only_counts: bool) -> Rendered:
        try:
            prompt = await self._apply_template(chat, asked, only_counts)
        except (VLLMClientError, ValueError):
            if not chat.may_merge_system or all(m["role"] != "system" for m in asked.messages[1:]):
                raise
            asked.messages = with_one_system_message(asked.messages)
            prompt = await self._apply_template(chat, asked, only_counts)
        rendered = Rendered(prompt)
        if chat.parse and not only_counts and (kind := self._online.parser):
            adjusted = asked.model_fields_set & ADJUSTED
            rendered.sampling = {name: getattr(asked, name) for name in adjusted}
            if structure := asked.extract_structured_outputs():
                rendered.sampling["structured_outputs"] = structure
            if kind.reasoning_parser_cls and chat.thinking_budget is not None:
                rendered.sampling["thinking_token_budget"] = chat.thinking_budget
            strips_calls = getattr(kind.tool_parser_cls, "engine_based_streaming", False)
            if chat.tools or kind.reasoning_parser_cls or strips_calls or self._online.use_harmony:
                self._add_parser(rendered, asked)
        return rendered

    async def _apply_template(self, chat: Chat, asked: Any, only_counts: bool) -> Any:
        online = self._online
        if chat.parse and (online.use_harmony or not only_counts):
            if error := getattr(result := await online.render_chat(asked), "error", None):
                raise ValueError(error.message)
            return result[1][0]
        defaults = () if self._keeps_template else self._template_defaults()
        tools = asked.tools and [tool.model_dump() for tool in asked.tools]
        _, (prompt,) = await online.preprocess_chat(
            asked, asked.messages, *defaults, tool_dicts=tools, skip_mm_cache=only_counts
        )
        return prompt

    def _template_defaults(self) -> tuple[Any, ...]:
        online = self._online
        return (
            self.template,
            online.chat_template_content_format,
            online.default_chat_template_kwargs,
        )

    def _add_parser(self, rendered: Rendered, asked: Any) -> None:
        online, token_ids = self._online, rendered.token_ids
        if self._keeps_template:
            variables = online.effective_chat_template_kwargs(asked)
        else:
            *template, defaults = self._template_defaults()
            variables = (
                asked.build_chat_params(*template).with_defaults(defaults).chat_template_kwargs
            )
        options = {"chat_template_kwargs": variables}
        parts = (self._renderer.tokenizer, asked.tools)
        make = functools.partial(online.parser, *parts, model_config=online.model_config, **options)
        rendered.parsing = lambda: Parsing(make(), asked, token_ids)
        if online.parser.reasoning_parser_cls and rendered.sampling.get("structured_outputs"):
            has_ended = not asked.include_reasoning or getattr(asked, "_grammar_from_parser", False)
            has_ended = has_ended or make().is_reasoning_end(token_ids)
            rendered.reasoning = {"reasoning_ended": has_ended, "reasoning_parser_kwargs": options}


@contextlib.contextmanager
def refusing(name: str, *, has_media: bool = False, hint: str = "") -> Iterator[None]:
    """How vLLM turns a prompt down. Anything else is the server's fault, and is logged as one."""
    try:
        yield
    except (VLLMClientError, ValueError) as error:
        raise refusal_of(error, f"{name}: ", hint) from None
    except (AssertionError, RuntimeError) as error:  # such as markers that match no picture
        if not has_media:
            raise
        raise refusal_of(error, f"{name}: ", hint) from None
