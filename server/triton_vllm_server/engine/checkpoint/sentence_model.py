"""What sentence-transformers saves with a model: its prompts, its modules and its width."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Final, Self

from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.requests import Prompt
from triton_vllm_protocol.values import brief, refusal
from triton_vllm_server.config.settings import SettingsError

_DOCUMENT: Final = ("document", "passage", "corpus")
_INPUT_TYPES: Final = {  # Cohere's, Voyage's and NVIDIA's names, and the prompts that each may mean
    **dict.fromkeys(("query", "search_query"), ("query",)),
    **dict.fromkeys(("document", "search_document", "passage"), _DOCUMENT),
    **dict.fromkeys(("classification", "clustering"), ()),
}
_SERVABLE: Final = re.compile(r"(Transformer)?( Pooling)?( Dense)*( Normalize)?")
_POOLINGS: Final = ("mean", "mean_tokens", "cls", "cls_token", "lasttoken")


@dataclass(frozen=True)
class SentenceModel:
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    truncate_dim: int | None = None
    pools_prompt: bool = True
    pooling: list[str] = field(default_factory=list)  # its modules and mode, for the fingerprint

    @classmethod
    def adopt(cls, model: Any, given: Mapping[str, Any]) -> Self:
        """Takes vLLM's model configuration, before an engine is built from it, and model.json."""

        def read(name: str) -> Any:
            return get_hf_file_to_dict(name, model.model, model.revision) or {}

        saved = read("config_sentence_transformers.json")
        if activation := saved.get("activation_fn"):  # vLLM looks only where it once was saved
            model.hf_config.sentence_transformers = {"activation_fn": activation}
        modules = {each["path"]: each["type"].rpartition(".")[2] for each in read("modules.json")}
        poolings = (read(f"{path}/config.json") for path in modules if modules[path] == "Pooling")
        pooling: dict[str, Any] = next(poolings, {})
        modes = _pooling_modes(pooling)
        is_overridden = given.keys() & {"pooler_config", "hf_overrides"}
        if saved.get("model_type") != "CrossEncoder" and not is_overridden:
            _check_modules(list(modules.values()), modes)
        adopted = cls(
            saved.get("prompts") or {},
            saved.get("default_prompt_name"),
            saved.get("truncate_dim"),
            pooling.get("include_prompt", True),
            [*modules.values(), *modes, activation or ""],
        )
        try:
            adopted.prompt()
        except InvalidArgumentError as error:
            raise SettingsError(f"its default prompt cannot be used: {error.message}") from None
        return adopted

    def prompt(self, name: str | None = None, input_type: str | None = None) -> str:
        """What goes before a text, chosen as `encode`, `encode_query` and `encode_document` do."""
        if name is None and input_type is not None:
            if input_type not in {*self.prompts, *_INPUT_TYPES}:
                known = " or ".join(map(brief, {**self.prompts, **_INPUT_TYPES}))
                raise refusal("input_type", known, input_type)
            meanings = (input_type, *_INPUT_TYPES.get(input_type, ()))
            name = next(filter(self.prompts.get, meanings), None)
            name = name or next((each for each in meanings if each in self.prompts), None)
        if name is None:
            name = self.default_prompt_name or ""
        if name and name not in self.prompts:
            known = ", ".join(map(brief, self.prompts)) or "it has none"
            raise refusal("prompt_name", f"one of this model's prompts ({known})", name)
        if (prompt := self.prompts.get(name, "")) and not self.pools_prompt:
            raise InvalidArgumentError(
                f"this model leaves its prompt {name!r} out of its vectors (include_prompt is "
                "false), which vLLM cannot"
            )
        return prompt

    def prompted(
        self, inputs: list[Prompt], name: str | None = None, input_type: str | None = None
    ) -> list[Prompt]:
        """Token ids and chats are taken as they are."""
        prompt = self.prompt(name, input_type)
        if prompt and (name or input_type) and not all(isinstance(each, str) for each in inputs):
            raise InvalidArgumentError(f"{'prompt_name' if name else 'input_type'} needs text")
        return [prompt + each if isinstance(each, str) else each for each in inputs]


def _pooling_modes(config: Mapping[str, Any]) -> list[str]:
    if modes := config.get("pooling_mode"):
        return [modes] if isinstance(modes, str) else list(modes)
    prefix = "pooling_mode_"
    return [key.removeprefix(prefix) for key in config if key.startswith(prefix) and config[key]]


def _check_modules(kinds: list[str], modes: list[str]) -> None:
    """vLLM skips what it does not know, and gives other vectors."""
    if not _SERVABLE.fullmatch(" ".join(kinds)):
        fault = f"its modules.json has {', '.join(kinds)}; vLLM knows Pooling, Dense, Normalize"
    elif modes[1:] or not set(modes) <= set(_POOLINGS):
        fault = (
            f"it pools by {' and '.join(modes)}, and vLLM only by one of mean, cls and lasttoken"
        )
    else:
        return
    raise SettingsError(f"{fault}. To serve it with other vectors, set model.json's pooler_config")
