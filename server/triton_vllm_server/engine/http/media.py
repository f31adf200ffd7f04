"""Finds the media in a request body, and refuses those that vLLM must not fetch."""

import base64
from argparse import Namespace
from collections.abc import Iterator
from typing import Any, Final
from urllib.parse import urlsplit

from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.tasks import TASKS
from triton_vllm_protocol.values import brief
from triton_vllm_server.config.settings import Settings
from triton_vllm_server.engine.http.scoring import QUERIES

_PICTURE: Final = "image_url"
_URL_FIELDS: Final = (_PICTURE, "audio_url", "video_url")
_WITH_MEDIA: Final = ("messages", "input", *QUERIES, *TASKS["rerank"].batches)


class Media:
    def __init__(self) -> None:
        self.pictures: list[bytes] = []  # those that came inline
        self.inline_characters = 0
        self.must_be_fetched = False


def read_media(body: dict[str, Any], limits: Settings, args: Namespace) -> Media:
    media = Media()
    pictures = 0
    for field in _WITH_MEDIA:
        for name, kind, url in _media(field, body.get(field)):
            pictures += kind == _PICTURE
            limits.check_size("the number of images", pictures, "max_images")
            if url[:5].lower() != "data:":
                _check_address(name, url, args)
                media.must_be_fetched = True
                continue
            media.inline_characters += len(url)
            if kind == _PICTURE:
                media.pictures.append(_decode(name, url))
    return media


def _media(name: str, node: Any) -> Iterator[tuple[str, str, str]]:
    """Yield the place, kind and URL of each item, in OpenAI's forms and Anthropic's."""
    if type(node) is list:
        for index, item in enumerate(node):
            if type(item) in (list, dict):
                yield from _media(f"{name}[{index}]", item)
    elif type(node) is dict:
        for kind in _URL_FIELDS:
            value = node.get(kind)
            url = value.get("url") if type(value) is dict else value
            if type(url) is str:
                yield f"{name}.{kind}", kind, url
        source = node.get("source")
        if node.get("type") == "image" and type(source) is dict:
            inline = f"data:;base64,{source.get('data')}"
            url = str(source.get("url")) if source.get("type") == "url" else inline
            yield f"{name}.source", _PICTURE, url
        for part in ("content", "output"):
            yield from _media(f"{name}.{part}", node.get(part))


def _decode(name: str, url: str) -> bytes:
    header, _, data = url.partition(",")
    try:
        if header.endswith(";base64"):
            return base64.b64decode(data, validate=True)
    except ValueError:
        pass
    raise InvalidArgumentError(f"{name} must have the form data:image/TYPE;base64,BASE64")


def _check_address(name: str, url: str, args: Namespace) -> None:
    """vLLM checks again as it fetches. This refusal is the one that says what to do."""
    try:
        address = urlsplit(url)
    except ValueError:
        raise InvalidArgumentError(f"{name} is not a URL: {brief(url)}") from None
    if address.scheme == "file" and args.allowed_local_media_path:
        return
    if address.scheme in ("http", "https") and address.hostname in args.allowed_media_domains:
        return
    raise InvalidArgumentError(
        f"{name} must be a data: URL, or name a host in model.json's allowed_media_domains, "
        f"not {brief(url)}"
    )
