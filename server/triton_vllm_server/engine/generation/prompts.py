"""Renders text, token ids, chat messages and pictures into what the engine takes."""

import argparse
import dataclasses
import functools
from contextvars import ContextVar
from typing import Any, Final

from vllm.exceptions import VLLMClientError
from vllm.renderers import ChatParams

from triton_vllm_protocol.errors import InvalidArgumentError, Reason
from triton_vllm_protocol.http_errors import TOO_LONG
from triton_vllm_protocol.requests import Generate, Message, Tokenize
from triton_vllm_protocol.values import decode_base64
from triton_vllm_server.config.settings import Settings
from triton_vllm_server.engine import internals
from triton_vllm_server.engine.generation.limits import check_token_ids
from triton_vllm_server.engine.generation.pictures import decode_pictures
from triton_vllm_server.engine.tasks import tasks_of

EngineInput = dict[str, Any]

_PLAIN_CHAT_TEMPLATE = (
    "{{ bos_token or '' }}"
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}: {{ message['content'] }}{{ '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
_PLACEHOLDER_HINT = "; the text needs the model's marker for each image, or send messages instead"
# How vLLM turns a prompt down. Anything else is a fault of the server, and must be logged as one.
_REFUSALS = (VLLMClientError, ValueError)
_PICTURE_REFUSALS = (*_REFUSALS, AssertionError, RuntimeError)  # markers that match no picture


ADAPTERS_TEMPLATE: Final = ContextVar[str | None]("adapters_template", default=None)
"""Set for each request's task, and so for all that any way in does for that request."""


class Prompts:
    def __init__(self, llm: Any, args: argparse.Namespace, settings: Settings) -> None:
        self._llm = llm
        self._renderer = llm.renderer
        self._settings = settings
        self._args = args
        has_template = getattr(llm.renderer.tokenizer, "chat_template", True)
        # vLLM would write a reranker's query and document as a chat, and spoil its scores.
        needs_none = llm.model_config.is_multimodal_model or "rerank" in tasks_of(llm.model_config)
        if not (args.chat_template or has_template or needs_none):
            args.chat_template = _PLAIN_CHAT_TEMPLATE  # the HTTP app reads it there too
        self._template = internals.find("load_chat_template")(args.chat_template)
        if llm.model_config.hf_config.model_type in ("idefics3", "smolvlm"):
            _count_unsplit_pictures()
        if "chat_template" not in settings.engine_args:
            self._let_adapters_bring_templates()

    @property
    def template_text(self) -> object:
        return self._template or getattr(self._renderer.tokenizer, "chat_template", None)

    def _let_adapters_bring_templates(self) -> None:
        render = self._renderer.render_chat_async

        def render_chat(conversations: Any, params: Any, *rest: Any, **options: Any) -> Any:
            if (own := ADAPTERS_TEMPLATE.get()) and params.chat_template in (None, self._template):
                params = dataclasses.replace(params, chat_template=own)
            return render(conversations, params, *rest, **options)

        self._renderer.render_chat_async = render_chat

    async def render(self, request: Generate) -> EngineInput:
        sampling = request.sampling
        options: dict[str, Any] = {}
        if "add_special_tokens" in sampling:
            options["add_special_tokens"] = sampling["add_special_tokens"]
        if "truncate_prompt_tokens" in sampling:
            options["truncate_prompt_tokens"] = sampling["truncate_prompt_tokens"]
            options["truncation_side"] = "left"
        if request.messages is not None:
            rendered = await self._chat(request.messages, request.images, True, options)
        else:
            prompt = request.text if request.text is not None else request.token_ids
            assert prompt is not None
            rendered = await self.completion(prompt, request.images, options)
        if "cache_salt" in sampling:
            rendered["cache_salt"] = sampling["cache_salt"]
        return rendered

    async def render_unbounded(self, request: Tokenize) -> EngineInput:
        options = {"max_total_tokens": None}
        if request.messages is not None:
            return await self._chat(request.messages, [], request.add_generation_prompt, options)
        return await self.completion(request.text or "", [], options)

    async def completion(
        self, source: str | list[int], images: list[bytes], options: dict[str, Any]
    ) -> EngineInput:
        prompt: dict[str, Any]
        if isinstance(source, str):
            prompt = {"prompt": source}
        else:
            check_token_ids(self._llm, "the prompt's token ids", source)
            prompt = {"prompt_token_ids": source}
        if images:
            prompt["multi_modal_data"] = {"image": await self._pictures(images)}
        params = self._renderer.default_cmpl_tok_params
        refusals = _PICTURE_REFUSALS if images else _REFUSALS
        try:
            params = dataclasses.replace(params, **options) if options else params
            (rendered,) = await self._renderer.render_cmpl_async([prompt], params)
        except refusals as error:
            raise _unrenderable("the prompt", error, _PLACEHOLDER_HINT if images else "") from None
        return dict(rendered)

    def text_of(self, rendered: EngineInput) -> str:
        text: str | None = rendered.get("prompt")
        return text or self._renderer.get_tokenizer().decode(rendered["prompt_token_ids"])

    async def _chat(
        self, messages: list[Message], images: list[bytes], open_turn: bool, options: dict[str, Any]
    ) -> EngineInput:
        conversation = await self._with_pictures(messages, images)
        chat = ChatParams(
            chat_template=self._template,
            chat_template_content_format=self._args.chat_template_content_format,
            chat_template_kwargs={
                **(self._args.default_chat_template_kwargs or {}),
                "add_generation_prompt": open_turn,
                "tokenize": not hasattr(self._renderer.tokenizer, "chat_template"),
            },
        )
        refusals = _PICTURE_REFUSALS if self._llm.model_config.is_multimodal_model else _REFUSALS
        try:
            # The template writes the BOS, so the tokenizer must not add another.
            params = dataclasses.replace(
                self._renderer.default_chat_tok_params, **{"add_special_tokens": False, **options}
            )
            _, (rendered,) = await self._renderer.render_chat_async([conversation], chat, params)
        except refusals as error:
            raise _unrenderable("messages", error) from None
        return dict(rendered)

    async def _with_pictures(self, messages: list[Message], images: list[bytes]) -> list[Message]:
        """Rebuild each part, so that vLLM gets decoded pictures and never a URL to fetch."""
        files: list[bytes] = []
        slots: list[dict[str, Any]] = []

        def picture_part(data: bytes) -> dict[str, Any]:
            files.append(data)
            slots.append({"type": "image_pil"})
            return slots[-1]

        def rebuilt(part: dict[str, Any]) -> dict[str, Any]:
            if part["type"] == "text":
                return {"type": "text", "text": part["text"]}
            return picture_part(decode_base64("image_url", part["image_url"]["url"]))

        conversation = [dict(message) for message in messages]
        for message in conversation:
            if isinstance(message.get("content"), list):
                message["content"] = [rebuilt(part) for part in message["content"]]
        if images:
            asking = next((each for each in conversation[::-1] if each["role"] == "user"), None)
            if asking is None:
                raise InvalidArgumentError("image needs a user message to go with")
            content = asking.get("content") or []
            parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
            asking["content"] = [*map(picture_part, images), *parts]
        if files:
            for slot, picture in zip(slots, await self._pictures(files), strict=True):
                slot["image_pil"] = picture
        return conversation

    async def _pictures(self, files: list[bytes]) -> list[Any]:
        return await decode_pictures(files, self._settings)


@functools.cache
def _count_unsplit_pictures() -> None:
    """vLLM 0.29 counts no patch in a picture that is not split, which kills the engine."""
    from vllm.model_executor.models.idefics3 import Idefics3ProcessingInfo as Info

    count = Info.get_num_patches
    Info.get_num_patches = lambda self, **picture: max(count(self, **picture), 1)


def _unrenderable(name: str, error: Exception, hint: str = "") -> InvalidArgumentError:
    if getattr(error, "parameter", None) in TOO_LONG:
        return InvalidArgumentError(f"{name}: {error}", Reason.CONTEXT_LENGTH)
    return InvalidArgumentError(f"{name}: {str(error) or type(error).__name__}{hint}")
