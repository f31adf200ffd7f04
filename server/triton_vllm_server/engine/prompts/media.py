"""Rebuilds a chat's parts, so that vLLM gets decoded pictures, and only the allowed URLs."""

from argparse import Namespace
from typing import Any
from urllib.parse import urlsplit

from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.requests import Message
from triton_vllm_protocol.values import brief, decode_base64
from triton_vllm_server.config.settings import Settings
from triton_vllm_server.engine.prompts.pictures import decode_pictures


class Media:
    """Of one request. vLLM's own decoder takes any format, and far larger sizes."""

    def __init__(self, args: Namespace, settings: Settings) -> None:
        self.count = 0
        self.must_be_fetched = False
        self._args, self._settings = args, settings
        self._files: list[bytes] = []
        self._slots: list[dict[str, Any]] = []

    def rebuilt(self, messages: list[Message], images: list[bytes]) -> list[Message]:
        """The `images` go before the last question. The result is whole after `decode`."""
        conversation = [dict(message) for message in messages]
        for place, message in enumerate(conversation):
            if "reasoning_content" in message:  # its older name
                message.setdefault("reasoning", message.pop("reasoning_content"))
            if isinstance(parts := message.get("content"), list):
                name = f"messages[{place}].content"
                message["content"] = [self._part(f"{name}[{at}]", p) for at, p in enumerate(parts)]
        if images:
            asking = next((each for each in conversation[::-1] if each["role"] == "user"), None)
            if asking is None:
                raise InvalidArgumentError("image needs a user message to go with")
            content = asking.get("content") or []
            parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
            asking["content"] = [*map(self._picture, images), *parts]
        return conversation

    async def decode(self) -> None:
        if self._files:
            pictures = await decode_pictures(self._files, self._settings)
            for slot, picture in zip(self._slots, pictures, strict=True):
                slot["image_pil"] = picture

    def _part(self, name: str, part: dict[str, Any]) -> dict[str, Any]:
        if not (kind := part["type"]).endswith("_url"):
            self.count += kind == "input_audio"
            # With a `uuid`, vLLM would go by the part's keys, and not by its type.
            return {key: value for key, value in part.items() if key != "uuid"}
        url = part[kind] if isinstance(part[kind], str) else part[kind]["url"]
        if url[:5].lower() != "data:":
            self._check_address(f"{name}.{kind}", url)
            self.must_be_fetched = True
        elif kind == "image_url":
            return self._picture(decode_base64(f"{name}.{kind}", url.partition(",")[2]))
        self._count()
        return {"type": kind, kind: {"url": url}}

    def _picture(self, data: bytes) -> dict[str, Any]:
        self._count()
        self._files.append(data)
        self._slots.append({"type": "image_pil"})
        return self._slots[-1]

    def _count(self) -> None:
        self.count += 1
        self._settings.check_size("the number of images", self.count, "max_images")

    def _check_address(self, name: str, url: str) -> None:
        """vLLM checks again as it fetches. This refusal is the one that says what to do."""
        try:
            address = urlsplit(url)
        except ValueError:
            raise InvalidArgumentError(f"{name} is not a URL: {brief(url)}") from None
        is_local = address.scheme == "file" and self._args.allowed_local_media_path
        is_web = address.scheme in ("http", "https")
        if not (is_local or (is_web and address.hostname in self._args.allowed_media_domains)):
            raise InvalidArgumentError(
                f"{name} must be a data: URL, or name a host in model.json's "
                f"allowed_media_domains, not {brief(url)}"
            )
