"""The columns of the results: nested as JSON Lines holds them, or flat as a table does."""

from collections.abc import Iterable, Mapping
from typing import Any, Final

from triton_vllm_client.batch.errors import JobError
from triton_vllm_client.batch.reading.records import find_column
from triton_vllm_client.batch.rows import Row, RowResult
from triton_vllm_client.batch.running.requests import ROW_PARAMETERS
from triton_vllm_client.batch.settings import JobSettings

_DETAILED: Final = frozenset({"logprobs", "logprob_token_ids", "prompt_logprobs"})
_USAGE: Final = ("prompt_tokens", "completion_tokens", "total_tokens")
_EXAMPLES: Final = {"string": "", "integer": 0, "number": 0.0, "boolean": False}


class Columns:
    """A row's own fields, then the input's columns under names that are free."""

    def __init__(self, settings: JobSettings, inputs: list[str]) -> None:
        if settings.batch_lines:
            raise JobError(
                "OpenAI's batch lines are answered by llm-client, in JSON Lines; "
                "end --results-file in .jsonl"
            )
        self._settings, self._task = settings, settings.task
        self._picture_column = find_column(inputs, settings.image_column)
        properties = (settings.json_schema or {}).get("properties", {})
        self._parts = {
            "answer": {name: _example(each) for name, each in properties.items()},
            "probabilities": dict.fromkeys(settings.labels, 0.0),
        }
        """The objects that a table has a column for each key of."""
        self.answer = next(iter(self._task.outputs))
        self.id_column = find_column(inputs, "id")
        self.own = self._own_columns(inputs)
        """The flat names, each with a value of its type, or None where only the rows can tell."""
        shown = None if settings.template else find_column(inputs, self._task.column)
        carried = [column for column in inputs if column not in (self.id_column, shown)]
        nested = [name for name in self.own if name not in _USAGE and "." not in name]
        nested += ["usage", *self._task.outputs] + ["answer"] * bool(settings.json_schema)
        self._nested = _free_names(carried, inputs, nested)
        self.carried = _free_names(carried, inputs, self.own)
        """The flat name of each of the input's other columns."""
        self.names = [*self.own, *self.carried.values()]

    def nested(self, row: Row, result: RowResult) -> dict[str, Any]:
        settings = self._settings
        fields: dict[str, Any] = {"id": row.id}
        if settings.iterations > 1:
            fields["iteration"] = row.iteration
        if settings.compares:
            fields["lora_name"] = row.adapter or None
        fields[self._task.column] = result.prompt
        fields |= dict.fromkeys(self._task.outputs) | result.outputs
        if result.choices:
            fields["text"] = result.choices[0].text
            fields["finish_reason"] = result.choices[0].finish_reason
        if settings.json_schema:
            fields["answer"] = result.answer
        if choices := _choices(result):
            fields["choices"] = choices
        fields["usage"] = {name: getattr(result.usage, name) for name in _USAGE}
        fields["error"] = result.error
        for column, value in row.record.fields.items():
            if column in self._nested and not (column == self._picture_column and _embeds(value)):
                fields[self._nested[column]] = value
        return fields

    def flat(self, nested: Mapping[str, Any]) -> list[Any]:
        """The values for `names`."""
        own = {**nested, **nested["usage"]}
        for name, keys in self._parts.items():
            whole = nested[name] if keys and isinstance(nested[name], dict) else {}
            own |= {f"{name}.{key}": whole.get(key) for key in keys}
        return [*map(own.get, self.own), *map(nested.get, self._nested.values())]

    def _own_columns(self, inputs: list[str]) -> dict[str, Any]:
        settings, outputs = self._settings, self._task.outputs
        own: dict[str, Any] = {"id": None if self.id_column else 0}
        own |= {"iteration": 0} if settings.iterations > 1 else {}
        own |= {"lora_name": ""} if settings.compares else {}
        own[self._task.column] = ""
        if self._parts["answer"]:
            own["text"] = ""
            own |= self._columns_of("answer")
        for name, example in outputs.items():
            own |= self._columns_of(name) or {name: example}
        sampling = settings.sampling_parameters
        detailed = sampling.get("n", 1) > 1 or _DETAILED & sampling.keys()
        if "finish_reason" in outputs and (detailed or find_column(inputs, ROW_PARAMETERS)):
            own["choices"] = None
        return own | dict.fromkeys(_USAGE, 0) | {"error": ""}

    def _columns_of(self, name: str) -> dict[str, Any]:
        return {f"{name}.{key}": example for key, example in self._parts.get(name, {}).items()}


def _free_names(carried: list[str], inputs: list[str], own: Iterable[str]) -> dict[str, str]:
    names, reserved = {}, set(own)
    taken = {*reserved, *inputs}
    for column in carried:
        name = column
        while name in (reserved if name == column else taken):
            name = "input_" + name
        taken.add(name)
        names[column] = name
    return names


def _example(schema: Any) -> Any:
    kind = schema.get("type") if isinstance(schema, dict) else None
    match schema:
        case {"anyOf": [present, {"type": "null"}]}:  # as Pydantic writes `int | None`
            return _example(present)
        case {"type": [present, "null"]}:
            kind = present
    return [_example(schema.get("items"))] if kind == "array" else _EXAMPLES.get(str(kind))


def _embeds(value: Any) -> bool:
    pictures = value if isinstance(value, list) else [value]
    return any(isinstance(each, str) and each.startswith("data:") for each in pictures)


def _choices(result: RowResult) -> list[dict[str, Any]] | None:
    """Every choice in full, where the first one's text does not say it all."""
    scored = result.prompt_logprobs or any(choice.logprobs for choice in result.choices)
    if len(result.choices) < 2 and not scored:
        return None
    return [
        {
            "text": choice.text,
            "finish_reason": choice.finish_reason,
            "token_ids": choice.token_ids,
            "cumulative_logprob": choice.cumulative_logprob,
            "logprobs": choice.logprobs or None,
            "prompt_logprobs": result.prompt_logprobs,
        }
        for choice in result.choices
    ]
