"""The settings that shape answers. They are recorded, and a resumed job must repeat them."""

import json
from argparse import Namespace
from typing import Any, Final

import msgspec
from msgspec import Struct

from triton_vllm_client.batch.errors import JobError
from triton_vllm_client.batch.schema import read_schema
from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.sampling import FIELDS, check_sampling
from triton_vllm_protocol.values import brief, integer, json_object, read_fields

_DEFAULT_SAMPLING: Final = {"temperature": 0.1, "top_p": 0.95, "max_tokens": 100}
EMBEDDING_FIELDS: Final = {
    "dimensions": integer(1, 2**31 - 1),
    "truncate_prompt_tokens": FIELDS["truncate_prompt_tokens"],
    "lora_name": FIELDS["lora_name"],
    "priority": FIELDS["priority"],
}


class JobSettings(Struct, frozen=True, kw_only=True):
    """Each field is named after its flag."""

    model: str = "vllm_model"
    lora_name: tuple[str, ...] = ()
    sampling_parameters: dict[str, Any] = msgspec.field(default_factory=_DEFAULT_SAMPLING.copy)
    template: str | None = None
    chat: bool = False
    system: str | None = None
    image_column: str = "image"
    json_schema: dict[str, Any] | None = None
    embed: bool = False
    exclude_inputs_in_outputs: bool = False
    iterations: int = 1
    offset: int = 0

    @property
    def compares(self) -> bool:
        return len(self.lora_name) > 1

    @property
    def adapters(self) -> tuple[str | None, ...]:
        """What each prompt runs on. "" is the base model, and None leaves the choice open."""
        if self.compares:
            return tuple(dict.fromkeys(("", *self.lora_name)))
        return self.lora_name or (None,)

    def by_flag(self) -> dict[str, Any]:
        fields = msgspec.structs.asdict(self)
        sampling: dict[str, Any] = fields.pop("sampling_parameters")
        return {"--" + name.replace("_", "-"): value for name, value in fields.items()} | sampling


def read_settings(args: Namespace, base: JobSettings) -> JobSettings:
    """Lay the flags that were given over `base`."""
    given = {
        name: value
        for name in JobSettings.__struct_fields__
        if (value := getattr(args, name)) is not None
    }
    sampling = _given_sampling(args, args.embed or base.embed)
    if "lora_name" in sampling:
        given.setdefault("lora_name", [sampling.pop("lora_name")])
    given["sampling_parameters"] = base.sampling_parameters | sampling
    if "json_schema" in given:
        given["json_schema"] = read_schema(args.json_schema)
    if given.get("system"):
        given["chat"] = True
    try:
        # Through JSON, so that the values equal those read back from a record.
        encoded = msgspec.json.encode(msgspec.structs.asdict(base) | given)
    except UnicodeEncodeError:
        raise JobError("a flag's value is not valid UTF-8") from None
    settings = msgspec.json.decode(encoded, type=JobSettings)
    if settings.embed and (settings.chat or settings.json_schema):
        raise JobError("--embed takes no --chat, --system or --json-schema")
    if settings.json_schema and "structured_outputs" in settings.sampling_parameters:
        raise JobError("give --json-schema or structured_outputs, not both")
    return settings


def check_parameters(name: str, raw: dict[str, Any], embed: bool) -> dict[str, Any]:
    if embed:
        return read_fields(f"with --embed, {name}", raw, EMBEDDING_FIELDS)
    return check_sampling(raw, name)


def _given_sampling(args: Namespace, embed: bool) -> dict[str, Any]:
    flags = {
        name: value for name in _DEFAULT_SAMPLING if (value := getattr(args, name)) is not None
    }
    name = "--sampling-parameters"
    try:
        return check_parameters(
            name, json_object(name, args.sampling_parameters or {}) | flags, embed
        )
    except InvalidArgumentError as error:
        raise JobError(error.message) from error


def differences(old: dict[str, Any], new: dict[str, Any]) -> dict[str, str]:
    """By flag or sampling field, a sentence on each setting that changed."""
    return {
        name: f"{name} was {_shown(old.get(name))} and is now {_shown(new.get(name))}"
        if name != "--json-schema"
        else "--json-schema is not the same schema"
        for name in old | new
        # The order of a schema's properties is the order of the answer.
        if json.dumps(old.get(name)) != json.dumps(new.get(name))
    }


def _shown(value: object) -> str:
    if value is None or value == () or value is False:
        return "not set"
    return "set" if value is True else brief(list(value) if isinstance(value, tuple) else value)
