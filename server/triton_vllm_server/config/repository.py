"""What the `config.pbtxt` files of a model repository say about a model and those beside it."""

import functools
import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Final

import msgspec
from google.protobuf import descriptor_pb2, json_format, message_factory, text_format

ORIGIN_FILE: Final = ".origin"
"""In a version folder of `llm-server`'s mirror, the path of the folder that it stands for."""

# The few fields that we read, since NVIDIA's image need not have tritonclient's schema.
_SCHEMA: Final = """
name: "triton_vllm_config.proto"
message_type {
  name: "Config"
  field { name: "instance_group" number: 1 label: LABEL_REPEATED type_name: "Group" }
  field { name: "parameters" number: 2 label: LABEL_REPEATED type_name: "Config.ParametersEntry" }
  field { name: "ensemble_scheduling" number: 3 type_name: "Ensemble" }
  field { name: "backend" number: 4 type: TYPE_STRING }
  nested_type {
    name: "ParametersEntry"
    options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type_name: "Parameter" }
  }
}
message_type {
  name: "Group"
  field { name: "count" number: 1 type: TYPE_INT32 }
  field { name: "kind" number: 2 type_name: "Kind" }
  field { name: "gpus" number: 3 label: LABEL_REPEATED type: TYPE_INT32 }
}
message_type { name: "Parameter" field { name: "string_value" number: 1 type: TYPE_STRING } }
message_type {
  name: "Ensemble"
  field { name: "step" number: 1 label: LABEL_REPEATED type_name: "Step" }
}
message_type { name: "Step" field { name: "model_name" number: 1 type: TYPE_STRING } }
enum_type {
  name: "Kind"
  value { name: "KIND_AUTO" number: 0 }
  value { name: "KIND_GPU" number: 1 }
  value { name: "KIND_CPU" number: 2 }
  value { name: "KIND_MODEL" number: 3 }
}
"""
_Message: Final[Any] = message_factory.GetMessages(
    [text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto())]
)["Config"]


class InstanceGroup(msgspec.Struct):
    count: int = 1
    kind: str = "KIND_AUTO"
    gpus: list[int] = []


class TritonConfig(msgspec.Struct):
    """Reads Triton's JSON of a config too."""

    backend: str = ""
    instance_group: list[InstanceGroup] = []
    parameters: dict[str, dict[str, str]] = {}
    ensemble_scheduling: dict[str, Any] = {}

    def steps(self) -> frozenset[str]:
        """The models that it calls, if it is an ensemble."""
        steps = self.ensemble_scheduling.get("step", ())
        return frozenset(step.get("model_name", "") for step in steps)

    def parameter(self, name: str) -> str:
        return self.parameters.get(name, {}).get("string_value", "")


def origin_of(version: Path) -> Path:
    """The user's own folder for the one that Triton has loaded."""
    pointer = version / ORIGIN_FILE
    return Path(os.fsdecode(pointer.read_bytes())) if pointer.is_file() else version


def settings_folders(model: Path) -> list[Path]:
    """Those of a model's version folders that have a `model.json`, or else its own if it has."""
    files = list(model.glob("*/model.json")) or list(model.glob("model.json"))
    return [file.parent for file in files]


def deployment_name(identity: object) -> str:
    """For a server that was given none. Clients see it, so it shows no path."""
    return hashlib.blake2b(repr(identity).encode(), digest_size=6).hexdigest()


def deployment_of(repository: Path) -> str:
    return deployment_name(os.path.realpath(repository))


def read_config(model: Path) -> TritonConfig:
    """One that is missing or torn counts as empty."""
    try:
        return _parse((model / "config.pbtxt").read_text(errors="replace"))
    except OSError:
        return TritonConfig()


def read_configs(repository: Path) -> Iterator[tuple[Path, TritonConfig]]:
    """Each model's folder and config."""
    return ((folder, read_config(folder)) for folder in sorted(repository.glob("[!.]*/")))


def may_be_a_step(name: str, repository: Path) -> bool:
    """Whether an ensemble names it, or a Python model that is not ours might call it by BLS."""
    return any(
        name in config.steps() or (config.backend == "python" and not settings_folders(folder))
        for folder, config in read_configs(repository)
    )


@functools.lru_cache(1024)
def _parse(text: str) -> TritonConfig:
    # Python's parser skips an unknown list only after the colon that Triton's lets one omit.
    text = re.sub(r"(\w)(\s*(#.*\n\s*)*\[)", r"\1:\2", text)
    try:
        message = text_format.Parse(text, _Message(), allow_unknown_field=True)
    except (text_format.ParseError, RecursionError):
        return TritonConfig()
    fields = json_format.MessageToDict(message, preserving_proto_field_name=True)
    return msgspec.convert(fields, TritonConfig)
