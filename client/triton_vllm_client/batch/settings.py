"""The settings that shape answers. They are recorded, and a resumed job must repeat them."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct

from triton_vllm_client.batch.errors import JobError
from triton_vllm_client.batch.tasks import DEFAULT_SAMPLING, TASKS, JobTask
from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.labels import read_labels
from triton_vllm_protocol.values import brief


class JobSettings(Struct, frozen=True, kw_only=True):
    """Each field is named after its flag."""

    model: str = "vllm_model"  # "" leaves it to each of OpenAI's batch lines
    lora_name: tuple[str, ...] = ()
    compare: bool = False
    sampling_parameters: dict[str, Any] = msgspec.field(default_factory=DEFAULT_SAMPLING.copy)
    template: str | None = None
    chat: bool = False
    system: str | None = None
    image_column: str = "image"
    json_schema: dict[str, Any] | None = None
    embed: bool = False
    score: bool = False
    classify: bool = False
    labels: tuple[str, ...] = ()
    transcribe: bool = False
    batch_lines: bool = False
    exclude_inputs_in_outputs: bool = False
    iterations: int = 1
    offset: int = 0

    @property
    def task_name(self) -> str:
        return next((name for name in TASKS if getattr(self, name, False)), "generate")

    @property
    def task(self) -> JobTask:
        return TASKS[self.task_name]

    @property
    def compares(self) -> bool:
        return self.compare or len(self.lora_name) > 1

    @property
    def adapters(self) -> tuple[str | None, ...]:
        """What each prompt runs on. "" is the base model, and None leaves the choice open."""
        if self.compares:
            return tuple(dict.fromkeys(("", *self.lora_name)))
        return self.lora_name or (None,)

    def by_flag(self) -> dict[str, Any]:
        fields = msgspec.structs.asdict(self)
        sampling: dict[str, Any] = fields.pop("sampling_parameters")
        return {flag_of(name): value for name, value in fields.items()} | sampling


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def read_settings(given: Mapping[str, Any], base: JobSettings | None) -> JobSettings:
    """Lay the settings that were given over those of an earlier run, or else the defaults."""
    fields = msgspec.structs.asdict(base or JobSettings()) | dict(given)
    fields["chat"] = fields["chat"] or bool(given.get("system"))
    fields["classify"] = fields["classify"] and not fields["labels"]
    task = _checked_task(fields)
    try:
        if "labels" in given:
            read_labels("--labels", given["labels"])
        sampling = task.check_parameters("--sampling-parameters", given["sampling_parameters"])
    except InvalidArgumentError as error:
        raise JobError(error.message) from error
    if "lora_name" in sampling:
        fields["lora_name"] = given.get("lora_name", [sampling.pop("lora_name")])
    fields["sampling_parameters"] = {
        **(base.sampling_parameters if base else task.defaults),
        **sampling,
    }
    try:
        # Through JSON, so that the values equal those read back from a record.
        settings = msgspec.json.decode(msgspec.json.encode(fields), type=JobSettings)
    except UnicodeEncodeError:
        raise JobError("a setting's value is not valid UTF-8") from None
    except (TypeError, msgspec.ValidationError) as error:  # from Python, not from flags
        raise JobError(f"a setting has the wrong type: {error}") from None
    if settings.compare and not any(settings.lora_name):
        raise JobError("--compare needs an adapter to compare with the base model: --lora-name")
    if settings.json_schema and "structured_outputs" in settings.sampling_parameters:
        raise JobError("give --json-schema or structured_outputs, not both")
    return settings


def _checked_task(fields: dict[str, Any]) -> JobTask:
    *others, name = [name for name in TASKS if fields.get(name)] or ["generate"]
    task, usual = TASKS[name], JobSettings()
    unwanted = others + [each for each in task.refuses if fields[each] != getattr(usual, each)]
    flags = ["--chat or --system" if each == "chat" else flag_of(each) for each in unwanted]
    if name == "batch_lines" and (flags := flags + list(fields["sampling_parameters"])):
        raise JobError(f"OpenAI's batch lines hold their own settings, so drop {', '.join(flags)}")
    if flags:
        raise JobError(f"{flag_of(name)} takes no {', '.join(flags)}")
    return task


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
