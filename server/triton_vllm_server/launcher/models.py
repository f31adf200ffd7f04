"""Turn `--model`, `--lora` and `--engine-arg` into a model repository."""

import contextlib
import json
import os
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import triton_vllm_server
from triton_vllm_protocol.config_file import PATH_SETTINGS
from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.values import brief, parse_json, suggest
from triton_vllm_server.config.adapter_files import ON_THE_HUB
from triton_vllm_server.config.repository import settings_folders
from triton_vllm_server.config.settings import SettingsError, read_settings
from triton_vllm_server.launcher.console import LaunchError
from triton_vllm_server.launcher.options import Options

DEFAULT_NAME = "vllm_model"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(:[\w.-]+)?", re.ASCII)
_ASSIGNMENT = re.compile(r"(?:(?P<model>[^:=]+):)?(?P<key>[^=]+)=(?P<value>.*)", re.DOTALL)


@dataclass
class ModelSpec:
    settings: dict[str, Any]
    adapters: dict[str, str] = field(default_factory=dict)


def template_folder() -> Path:
    package = Path(triton_vllm_server.__file__).resolve().parent
    in_wheel = package / "model_template"
    return in_wheel if in_wheel.is_dir() else package.parents[1] / "model_repository" / DEFAULT_NAME


def plan_models(options: Options) -> dict[str, ModelSpec]:
    models: dict[str, ModelSpec] = {}
    for text in options.model:
        name, source = _name_and_source(text, alone=len(options.model) == 1)
        if name in models:
            raise LaunchError(f"two models are named {name}.\nName them: --model NAME={source}")
        models[name] = ModelSpec({"model": source})
    if not models:
        defaults = json.loads((template_folder() / "1" / "model.json").read_text())
        models[DEFAULT_NAME] = ModelSpec(defaults)
    _apply_engine_args(options, models)
    _apply_adapters(options, models)
    return models


def write_repository(models: dict[str, ModelSpec], folder: Path) -> None:
    for name, model in models.items():
        version = folder / name / "1"
        version.mkdir(parents=True)
        for file in ("config.pbtxt", "1/model.py"):
            shutil.copyfile(template_folder() / file, folder / name / file)
        (version / "model.json").write_text(json.dumps(model.settings, indent=2))
        if model.adapters:
            (version / "multi_lora.json").write_text(json.dumps(model.adapters, indent=2))


def check_repository(folder: Path) -> None:
    if not folder.is_dir():
        raise LaunchError(f"the model repository {folder} is not a folder.\nCheck the path.")
    if (
        (folder / "config.pbtxt").exists()
        or any(folder.glob("model.json"))
        or any(folder.glob("[0-9]/model.json"))
    ):
        raise LaunchError(
            f"{folder} is one model, not a repository.\nPass --model-repository {folder.parent}"
        )
    if (folder / "config.json").exists():
        raise LaunchError(f"{folder} holds weights, not a repository.\nPass --model {folder}")
    if not any(child.is_dir() and child.name[0] != "." for child in folder.iterdir()):
        raise LaunchError(
            f"the model repository {folder} holds no model.\n"
            f"Copy {template_folder()} into it as {DEFAULT_NAME}, or use --model."
        )


def has_model_on_demand(repository: Path) -> bool:
    for folder in (each for model in repository.glob("*/") for each in settings_folders(model)):
        with contextlib.suppress(SettingsError):  # its load reports that
            if read_settings(folder).on_demand:
                return True
    return False


def _name_and_source(text: str, *, alone: bool) -> tuple[str, str]:
    name, equals, source = text.partition("=")
    if not equals or os.path.exists(text):
        name, source = "", text
    path = os.path.expanduser(source)
    if os.path.exists(path):
        source = os.path.abspath(path)
        if settings_folders(Path(source)) and not os.path.exists(f"{source}/config.json"):
            raise LaunchError(
                f"{source} holds a model.json, not weights.\n"
                f"Pass --model-repository {os.path.dirname(source)}"
            )
    elif "://" not in source and not _is_hub_id(source):
        raise LaunchError(
            f"--model {brief(source)} is neither a folder, a file nor a Hugging Face id.\n"
            "Check the path, or give an id such as HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    last_part = source.rstrip("/").rpartition("/")[2]
    name = name or (DEFAULT_NAME if alone else re.sub(r"[^A-Za-z0-9_.-]", "_", last_part))
    if not _NAME.fullmatch(name):
        raise LaunchError(
            f"{brief(name)} cannot be a model's name.\n"
            "Pass --model NAME=ID, with up to 100 letters, digits, dots, dashes and underscores."
        )
    return name, source


def _is_hub_id(text: str) -> bool:
    is_file = text.endswith(".gguf") and ":" not in text
    return bool(_HUB_ID.fullmatch(text)) and not is_file


def _apply_engine_args(options: Options, models: dict[str, ModelSpec]) -> None:
    assignments = [_assignment("--engine-arg", text, models) for text in options.engine_arg]
    # A setting for one model wins over a setting for all, wherever it stands.
    for targets, key, text in sorted(assignments, key=lambda each: -len(each[0])):
        key = key.lstrip("-").replace("-", "_")
        for model in targets:
            model.settings[key] = _engine_value(key, text)


def _engine_value(key: str, text: str) -> Any:
    try:
        return parse_json(f"--engine-arg {key}", text)
    except InvalidArgumentError as error:
        if re.match(r'\s*(\[|"|\{(?![{%#]))', text):  # meant as JSON, and not a Jinja template
            raise LaunchError(f"{error.message}.\nQuote the argument for your shell.") from None
    # The backend takes a relative path from the model's folder, not from here.
    is_path = key.endswith(PATH_SETTINGS)
    path = os.path.expanduser(text)
    return os.path.abspath(path) if is_path and os.path.exists(path) else text


def _apply_adapters(options: Options, models: dict[str, ModelSpec]) -> None:
    for text in options.lora:
        targets, name, path = _assignment("--lora", text, models)
        if len(targets) > 1:
            raise LaunchError(
                f"--lora {brief(text)} does not say which model it adapts.\n"
                f"Write MODEL:NAME=PATH, where MODEL is one of {', '.join(models)}."
            )
        folder = Path(os.path.abspath(os.path.expanduser(path)))
        owner, _, repository = (path := path.removeprefix(ON_THE_HUB)).partition("/")
        is_remote = repository and _is_hub_id(path) and not os.path.exists(owner)
        if not is_remote and not (folder / "adapter_config.json").is_file():
            raise LaunchError(
                f"--lora {name}: {folder} has no adapter_config.json.\n"
                "Give the folder that the adapter was saved to, or its Hugging Face id."
            )
        if name in targets[0].adapters:
            raise LaunchError(f"two adapters are named {brief(name)}.\nRename one.")
        targets[0].adapters[name] = ON_THE_HUB + path if is_remote else str(folder)


def _assignment(
    flag: str, text: str, models: dict[str, ModelSpec]
) -> tuple[list[ModelSpec], str, str]:
    parts = _ASSIGNMENT.fullmatch(text)
    if parts is None:
        raise LaunchError(f"{flag} takes NAME=VALUE, not {brief(text)}.")
    name = parts["model"]
    if name and name not in models:
        hint = suggest(name, models) or f"; the models are {', '.join(models)}."
        raise LaunchError(f"{flag} names the model {brief(name)}, which is not served{hint}")
    return [models[name]] if name else list(models.values()), parts["key"], parts["value"]
