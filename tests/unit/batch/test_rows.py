"""From a record to a request, and from a result to bytes."""

import csv
import io
import json
import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from triton_vllm_client import Choice
from triton_vllm_client.batch.errors import JobError, RowError
from triton_vllm_client.batch.reading.records import Record
from triton_vllm_client.batch.reading.template import PromptTemplate
from triton_vllm_client.batch.rows import Row, RowResult
from triton_vllm_client.batch.running.requests import RequestBuilder
from triton_vllm_client.batch.running.schema import AnswerValidator, read_schema
from triton_vllm_client.batch.running.stats import Latencies
from triton_vllm_client.batch.screens import printable
from triton_vllm_client.batch.settings import JobSettings
from triton_vllm_client.batch.writing.formats import FORMATS, safe_cell


def row_of(fields):
    return Row(0, Record(1, fields), 0, 0, None)


def render(kind, fields, text, **settings):
    format = FORMATS[kind](JobSettings(**settings), list(fields))
    result = RowResult("asked", choices=(Choice(0, text, [], "stop"),))
    return (format.header + format.render(row_of(fields), result)).decode("utf-8-sig")


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("Say {review_text} {n}", "Say a {n} 3"),
        ('{Review Text} as {"a": {"b": 1}}', 'a {n} as {"a": {"b": 1}}'),
        ('{{n}} is {n}, or {{"a": {n}}}', '{n} is 3, or {"a": 3}'),
    ],
)
def test_a_template_fills_columns_once_and_leaves_other_braces(template, expected):
    assert PromptTemplate(template).render({"Review Text": "a {n}", "n": 3}) == expected


def test_a_template_reaches_only_columns():
    with pytest.raises(RowError, match=r"no 'n.__class__'"):
        PromptTemplate("{n.__class__}").render({"n": 3})


def test_only_the_reserved_column_holds_settings(tmp_path):
    fields = {"prompt": "a", "n": 5, "stop": "x", "lora_name": "no", "messages": "3"}
    fields["Sampling Parameters"] = '{"seed": 7.0, "lora_name": "gamma"}'
    request = RequestBuilder(JobSettings(), tmp_path).build(row_of(fields))
    assert request.parameters == {"temperature": 0.1, "top_p": 0.95, "max_tokens": 100, "seed": 7}
    assert (request.prompt, request.adapter) == ("a", "gamma")


def test_the_system_message_yields_to_a_rows_own(tmp_path):
    requests = RequestBuilder(JobSettings(chat=True, system="job"), tmp_path)
    user, own = {"role": "user", "content": "a"}, {"role": "system", "content": "own"}
    default = {"role": "system", "content": "job"}
    assert requests.build(row_of({"prompt": "a"})).prompt == [default, user]
    assert requests.build(row_of({"messages": json.dumps([user])})).prompt == [default, user]
    assert requests.build(row_of({"messages": [own, user]})).prompt == [own, user]


def test_pictures_come_from_beside_the_input_or_from_data_urls(tmp_path):
    (tmp_path / "a.png").write_bytes(b"file")
    row = row_of({"prompt": "a", "image": ["a.png", "data:image/png;base64,aGk="]})
    assert RequestBuilder(JobSettings(), tmp_path).build(row).files == [b"file", b"hi"]
    assert RequestBuilder(JobSettings(image_column=""), tmp_path).build(row).files == []


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": " "}, "no prompt"),
        ({"prompt": 1}, "must be text"),
        ({"prompt": [1]}, "must be a list of objects"),
        ({"prompt": "a", "messages": [{}]}, "keep one"),
        ({"messages": ["a"]}, "list of objects"),
        ({"prompt": "a", "sampling_parameters": {"model": "x"}}, "no field 'model'"),
        ({"prompt": "a", "sampling_parameters": {"max_tokens": 5.5}}, "max_tokens must be"),
        ({"prompt": "a", "image": "/dev/zero"}, "is not a file"),
        ({"prompt": "a", "image": "https://example.invalid/a.png"}, "path or a data: URL"),
        ({"prompt": "a", "image": "data:image/png,?"}, "base64"),
    ],
)
def test_a_bad_row_names_its_cause(tmp_path, fields, cause):
    with pytest.raises(RowError, match=cause):
        RequestBuilder(JobSettings(), tmp_path).build(row_of(fields))


def test_input_columns_whose_names_are_taken_get_a_prefix():
    fields = {"ID": "x", "prompt": "p", "text": 1, "input_text": 2, "error": 3, "n": 4}
    row = json.loads(render("jsonl", fields, "said", template="{prompt}"))
    del row["usage"]
    own = {"id": "x", "prompt": "asked", "text": "said", "finish_reason": "stop", "error": None}
    carried = {"input_prompt": "p", "input_input_text": 1, "input_text": 2, "input_error": 3}
    assert row == own | carried | {"n": 4}


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(1)", "\t=1", " \n=1", "\uff1d1"])
def test_no_csv_cell_is_a_formula(text):
    header, row = csv.reader(io.StringIO(render("csv", {text: text}, text), newline=""))
    assert header[-1] == row[-1] == row[header.index("text")] == "'" + text


def test_numbers_stay_numbers_in_csv():
    assert [safe_cell(value) for value in (-5, "-1.5", "+3", None)] == ["-5", "-1.5", "+3", ""]


@given(st.text(st.characters(max_codepoint=0xD7FF) | st.sampled_from('\n\r",\x85\u2028')))
def test_any_answer_is_one_row_and_reads_back(text):
    [line] = render("jsonl", {}, text).splitlines()
    assert json.loads(line)["text"] == text
    [row] = csv.DictReader(io.StringIO(render("csv", {}, text), newline=""))
    assert row["text"] in (text, "'" + text)


@given(st.text(st.characters(max_codepoint=0xFF)))
def test_printable_text_holds_no_terminal_command(text):
    assert not {c for c in printable(text) if ord(c) < 32 or 127 <= ord(c) < 160} - {"\n", "\t"}


def test_percentiles_are_within_one_percent():
    generator = random.Random(1)
    values = sorted(generator.lognormvariate(0, 2) for _ in range(1000))
    latencies = Latencies()
    for value in values:
        latencies.add(value)
    for percent in (50, 90, 99):
        assert math.isclose(latencies.percentile(percent), values[percent * 10 - 1], rel_tol=0.01)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"type": "object",\n}', "line 2"),
        ('{"type": "strnig"}', r"not a valid schema at \$.type"),
        ('{"sentiment": "positive"}', "would allow any answer"),
        ("[]", "must be a JSON object"),
        ("[" * 100_000, "not valid JSON"),
    ],
)
def test_a_bad_schema_file_is_named(tmp_path, text, cause):
    (tmp_path / "s.json").write_text(text, encoding="utf-16")
    with pytest.raises(JobError, match=f"s.json: .*{cause}"):
        read_schema(str(tmp_path / "s.json"))


def test_a_schema_reads_no_other_file(tmp_path):
    (tmp_path / "any.json").write_text("{}")
    with pytest.raises(RowError, match="cannot be followed"):
        AnswerValidator({"$ref": (tmp_path / "any.json").as_uri()}).parse(Choice(0, "1", []))
