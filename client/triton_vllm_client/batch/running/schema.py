"""`--json-schema`: reading the schema, and holding each answer to it."""

import json
from typing import Any, Final

from triton_vllm_client import Choice
from triton_vllm_client.batch.errors import JobError, RowError
from triton_vllm_client.batch.reading.lines import read_text
from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.values import brief, check_json, parse_json

MAX_SCHEMA_CHARACTERS: Final = 1 << 20


def read_schema(path: str) -> dict[str, Any]:
    try:
        text = ""
        with open(path, "rb") as file:
            for block in read_text(file, None, lambda _: None):
                if len(text := text + block) > MAX_SCHEMA_CHARACTERS:
                    raise JobError(f"longer than {MAX_SCHEMA_CHARACTERS:,} characters")
        return check_schema(json.loads(text.removeprefix("\ufeff")))
    except OSError as error:
        cause = error.strerror
    except (ValueError, RecursionError) as error:
        cause = f"not valid JSON: {error}"
    except JobError as error:
        cause = str(error)
    raise JobError(f"--json-schema {path}: {cause}")


def check_schema(schema: Any) -> dict[str, Any]:
    from jsonschema import SchemaError

    if not isinstance(schema, dict):
        raise JobError(f"a schema must be a JSON object, not {brief(schema)}")
    validator = _validator_class(schema)
    try:
        check_json("the schema", schema)
        validator.check_schema(schema)
    except InvalidArgumentError as error:
        raise JobError(error.message) from error
    except SchemaError as error:
        raise JobError(f"not a valid schema at {error.json_path}: {error.message[:200]}") from error
    if not schema.keys() & validator.VALIDATORS.keys():
        raise JobError("no keyword such as 'type' at the top, so it would allow any answer")
    return schema


def _validator_class(schema: dict[str, Any]) -> Any:
    from jsonschema.validators import Draft202012Validator, validator_for

    return validator_for({"$schema": str(schema.get("$schema"))}, default=Draft202012Validator)


class AnswerValidator:
    """The engine enforces only part of JSON Schema, so every answer is validated too."""

    def __init__(self, schema: dict[str, Any]) -> None:
        from referencing import Registry

        # With an empty registry, a `$ref` to a URL is an error and not a download.
        self._validator = _validator_class(schema)(schema, registry=Registry())

    def parse(self, choice: Choice) -> Any:
        from jsonschema.exceptions import best_match
        from referencing.exceptions import Unresolvable

        if choice.finish_reason == "length":
            raise RowError("the answer was cut off; raise --max-tokens")
        try:
            answer = parse_json("the answer", choice.text)
            fault = best_match(self._validator.iter_errors(answer))
        except InvalidArgumentError as error:
            raise RowError(error.message) from error
        except (Unresolvable, RecursionError) as error:
            raise RowError(f"a $ref in the schema cannot be followed: {error}") from error
        if fault:
            raise RowError(f"the answer breaks the schema at {fault.json_path}: {fault.message}")
        return answer
