"""JSON Lines: an object a line, or a string that is the prompt."""

import json
from collections.abc import Iterable, Iterator

from triton_vllm_client.batch.errors import JobError
from triton_vllm_client.batch.reading.records import Record
from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.values import MAX_JSON_DEPTH, brief, check_json

# Python writes NaN for a missing number, and Infinity, which JSON can hold only as text.
_DECODER = json.JSONDecoder(parse_constant=lambda word: None if word == "NaN" else word)


def read_json_lines(lines: Iterable[str]) -> Iterator[Record]:
    first = True
    for number, line in enumerate(lines, 1):
        if not (text := line.strip()):
            continue
        if first and (text.startswith("[") or text == "{"):
            convert = "jq -c '.[]'" if text.startswith("[") else "jq -c ."
            raise JobError(
                f"line {number}: this is JSON, but not one object a line; convert it with {convert}"
            )
        first = False
        yield _record(number, text)


def _record(number: int, text: str) -> Record:
    try:
        value = _DECODER.decode(text)
        check_json("the row", value)
    except json.JSONDecodeError as error:
        return Record(number, {}, f"not valid JSON: {error.msg} at column {error.colno}")
    except RecursionError:
        return Record(number, {}, f"the row nests deeper than {MAX_JSON_DEPTH} levels")
    except InvalidArgumentError as error:
        return Record(number, {}, error.message)
    except ValueError:
        return Record(number, {}, "a number is too long")
    if isinstance(value, str):
        return Record(number, {"prompt": value})
    if isinstance(value, dict):
        return Record(number, value)
    return Record(number, {}, f"a row must be a JSON object, not {brief(value)}")
