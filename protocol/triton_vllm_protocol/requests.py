"""The kinds of work that a model takes, however they arrive."""

from typing import Any

from msgspec import Struct

Message = dict[str, Any]
"""A chat message in OpenAI's form."""


class _Request(Struct, tag_field="kind", omit_defaults=True):
    pass


class Resume(Struct, omit_defaults=True):
    """What the caller already has of one choice of an answer that broke off.

    The server goes on from there, within the original `max_tokens`, and reports only what is
    new. `text_length` counts code points, and may lag the tokens: text is held back while it
    could be the start of a stop string or is half a character.
    """

    token_ids: list[int]
    text_length: int
    finished: bool = False


class Generate(_Request, tag="generate"):
    """Give exactly one of `text`, `token_ids` and `messages`."""

    text: str | None = None
    token_ids: list[int] | None = None
    messages: list[Message] | None = None
    images: list[bytes] = []
    sampling: dict[str, Any] = {}
    stream: bool = False
    resume: Resume | list[Resume] | None = None  # from version 2 on, a list with every choice


class Embed(_Request, tag="embed"):
    input: str | list[int]
    dimensions: int | None = None
    lora_name: str | None = None
    truncate_prompt_tokens: int | None = None  # version 2
    priority: int = 0  # version 2
    prompt_name: str | None = None  # of those that the model was saved with


class Tokenize(_Request, tag="tokenize"):
    """Render `text` or `messages` as generation would, whatever their length."""

    text: str | None = None
    messages: list[Message] | None = None
    add_generation_prompt: bool = True


class Http(_Request, tag="http"):
    """A POST to an allowed route of vLLM's HTTP app.

    `lora_name` picks the adapter, as in sampling parameters. The body's own `model` is ignored,
    and replies name `reply_model`.
    """

    path: str
    body: bytes
    reply_model: str
    lora_name: str | None = None
    resume: bytes = b""  # version 2: the checkpoints received; the reply goes on, without a head
    file: bytes = b""  # the recording, for the audio routes, whose other fields are in `body`


Request = Generate | Embed | Tokenize | Http
