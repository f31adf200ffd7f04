"""Each model's conversation template: the operator's, or one derived from the model's own."""

import dataclasses
import importlib
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Final

import msgspec

from triton_vllm_client import Client
from triton_vllm_gateway.dialects.fastchat.layout import ChatLayout, derive_layout
from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.model_names import Target
from triton_vllm_protocol.requests import Message

_KEEP_SECONDS: Final = 60  # Triton may come back with another model under the same name


class _Conversation(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    roles: tuple[str, str]
    sep_style: int
    sep: str
    sep2: str | None = None
    system_template: str = "{system_message}"
    system_message: str = ""
    messages: list[tuple[str, str]] = []
    offset: int = 0
    stop_str: str | list[str] | None = None
    stop_token_ids: list[int] | None = None


def load_template(source: str) -> dict[str, Any]:
    """Read a JSON file, or look a name up in an installed FastChat. Raises `ValueError`."""
    if Path(source).is_file():
        try:
            conversation = msgspec.json.decode(Path(source).read_bytes(), type=_Conversation)
        except msgspec.DecodeError as error:
            raise ValueError(f"{source}: {error}") from None
        return msgspec.structs.asdict(conversation)
    try:
        known = importlib.import_module("fastchat.conversation").conv_templates
    except ImportError:
        raise ValueError(
            f"{source} is not a file; to name one of FastChat's templates, "
            "run `pip install --no-deps fschat`"
        ) from None
    if source not in known:
        raise ValueError(f"{source} is neither a file nor one of {', '.join(sorted(known))}")
    return {name: getattr(known[source], name) for name in _Conversation.__struct_fields__}


class Templates:
    def __init__(self, client: Client, given: Mapping[str, dict[str, Any]]) -> None:
        self._client = client
        self._given = given
        self._derived: dict[str, tuple[float, ChatLayout | str]] = {}

    async def conversation(self, target: Target) -> dict[str, Any]:
        if given := self._given_for(target):
            return given
        derived = await self._derive_once(target.status.name)
        if isinstance(derived, str):
            raise InvalidArgumentError(derived)
        return derived.conversation(target.name)

    async def derived(self, target: Target) -> ChatLayout | None:
        if self._given_for(target) or target.status.task != "generate":
            return None
        derived = await self._derive_once(target.status.name)
        return None if isinstance(derived, str) else derived

    def _given_for(self, target: Target) -> dict[str, Any] | None:
        names = (target.name, target.status.name, "")
        return next((self._given[name] for name in names if name in self._given), None)

    async def _derive_once(self, model: str) -> ChatLayout | str:
        """The template, or why the model has none that FastChat can follow."""
        expiry, derived = self._derived.get(model, (0.0, None))
        if derived is None or time.monotonic() > expiry:
            if derived is not None:  # others keep the old one meanwhile
                self._derived[model] = (time.monotonic() + _KEEP_SECONDS, derived)
            try:
                derived = await self._derive(model)
            except InvalidArgumentError as error:
                derived = error.message
            self._derived[model] = (time.monotonic() + _KEEP_SECONDS, derived)
        return derived

    async def _derive(self, model: str) -> ChatLayout:
        tokenize = partial(self._client.tokenize, model=model)

        async def render(messages: list[Message], answer: bool) -> str:
            return (await tokenize(messages, add_generation_prompt=answer)).text

        layout = await derive_layout(render)
        if not layout.stop:
            return layout
        once = (await tokenize(layout.stop)).token_ids
        twice = (await tokenize(layout.stop * 2)).token_ids
        is_one_token = list(twice) == [*once, once[-1]]
        return dataclasses.replace(layout, stop_token_id=once[-1] if is_one_token else None)
