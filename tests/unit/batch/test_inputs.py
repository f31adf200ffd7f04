"""Every shape of file gives the answers that the same rows give in JSON Lines."""

import datetime
import gzip
import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.batch.shapes import ROWS, SHAPES, lines, workbook, write_shapes, zstd
from triton_vllm_client.batch.errors import JobError, RowError
from triton_vllm_client.batch.reading.json_rows import read_json
from triton_vllm_client.batch.reading.number_formats import as_shown
from triton_vllm_client.batch.reading.template import PromptTemplate

OUT = "--results-file=out.jsonl"


@pytest.mark.parametrize(
    "names",
    [
        *SHAPES,
        "a.xlsx --sheet=data",
        "columns/1.parquet shards/part-2.jsonl.gz columns/10.parquet",
    ],
)
def test_each_shape_gives_the_results_of_json_lines(job, names):
    job.jsonl(ROWS)
    job.run("--input-prompts=in.jsonl", "--results-file=expected.jsonl")
    write_shapes(job)
    job.run(OUT, "--input-prompts", *names.split())
    assert job.rows() == job.rows("expected.jsonl")


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl.gz", gzip.compress(lines(ROWS), mtime=0)[:-12], "cut short or damaged"),
        ("a.jsonl.zst", zstd.compress(lines(ROWS))[:-5], "cut short or damaged"),
        ("a.json", b'[\n"a",\n"b"', "line 3: the file ends before"),
        ("a.json", b'["a"\n"b"]', "line 2: not valid JSON: a ','"),
        ("a.json", b'["a",\n{"prompt":\n}]', "line 3: not valid JSON"),
        ("a.json", b'["a"]\n["b"]', "line 2: more follows the array"),
        ("a.json", b"[" * 100_000, "nests deeper"),
        ("a.json", b"[]", "holds no prompts"),
        ("a.xlsx", b"id,prompt", "not readable as a workbook"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_stops_with_its_name_and_the_cause(job, name, data, message):
    (job / name).write_bytes(data)
    told = job.run("--input-prompts", name, status=1).stderr
    assert name in told and message in told


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [("a.xlsx", "openpyxl", "xlsx"), ("a.parquet", "pyarrow", "parquet")],
)
def test_a_missing_library_is_named_with_its_extra(job, monkeypatch, name, module, extra):
    (job / name).write_bytes(b"PK")
    monkeypatch.setitem(sys.modules, module, None)
    assert f"triton-vllm[{extra}]" in job.run("--input-prompts", name, status=1).stderr


texts = st.text('a"\\\n],é😀', max_size=4)
values = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=5,
)


def in_blocks(text, size):
    return (text[start : start + size] for start in range(0, len(text), size))


@given(st.lists(values, max_size=4), st.integers(1, 40), st.sampled_from([None, 0, 2]))
def test_an_array_cut_into_any_blocks_has_the_rows_of_json_lines(rows, size, indent):
    rows = [{"first": 1}, *rows]
    array = read_json(in_blocks(json.dumps(rows, indent=indent, ensure_ascii=False), size))
    expected = read_json(iter([lines(rows).decode()]))
    assert [(r.fields, r.fault) for r in array] == [(r.fields, r.fault) for r in expected]


def test_an_array_is_read_only_as_far_as_its_rows_are_wanted():
    blocks = iter(['[{"x": NaN},\n'] + ['"a",\n' * 100] * 1000)
    rows = read_json(blocks)
    assert [(next(rows).fields, next(rows).line)] == [({"x": None}, 2)]
    assert len(list(blocks)) > 995


@given(st.text('[]{},:"1e \n', max_size=12))
def test_any_text_gives_rows_or_a_message_with_a_line(text):
    try:
        numbers = [record.line for record in read_json(in_blocks(text, 3))]
    except JobError as error:
        assert str(error).startswith("line ")
    else:
        assert numbers == sorted(numbers)


MOMENT = datetime.datetime(2024, 2, 1, 13, 5, 9)


@pytest.mark.parametrize(
    ("value", "code", "shown"),
    [
        (123, "00000", "00123"),
        (0.1 + 0.2, "General", "0.3"),
        (4006381333931.0, "General", "4006381333931"),
        (1234.5, "#,##0.00", "1,234.50"),
        (2.675, "0.00", "2.68"),
        (-1234.5, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)', "$(1,234.50)"),
        (-5, "#,##0.00\\ [$€-407]", "-5.00 €"),
        (-0.001, "0.0", "0.0"),
        (0.125, "0.0%", "12.5%"),
        (1234567, '0.0,,"M"', "1.2M"),
        (12345.678, "0.00E+00", "1.23E+04"),
        (12345678, "000-00-0000", "012-34-5678"),
        (2025550123, "[<=9999999]###-####;(###) ###-####", "(202) 555-0123"),
        (7, '"No. "000', "No. 007"),
        (1.5, "# ?/?", "1.5"),
        (True, "General", "TRUE"),
        (MOMENT, "mm-dd-yy", "2024-02-01"),
        (MOMENT, "dd/mm/yyyy hh:mm", "01/02/2024 13:05"),
        (MOMENT, "[$-409]dddd, mmmm d, yyyy;@", "Thursday, February 1, 2024"),
        (MOMENT.time(), "h:mm:ss AM/PM", "1:05:09 PM"),
        (datetime.timedelta(hours=26, minutes=3), "[h]:mm", "26:03"),
    ],
)
def test_a_cell_reads_as_the_sheet_shows_it(value, code, shown):
    assert as_shown(value, code) == shown


@given(
    st.floats(allow_nan=False, allow_infinity=False) | st.integers() | st.just(MOMENT),
    st.text('0#?.,%E+-/;"\\_*[]<$@ymdhs ', max_size=12),
)
def test_any_format_code_gives_text(value, code):
    assert isinstance(as_shown(value, code), str)


def test_a_workbooks_cells_reach_the_prompt_as_shown(job, client):
    header = ["Day", "Price", "Count", "Note"]
    rows = [[(MOMENT, "d mmm yyyy"), (5, '"$"0.00'), 3, "a_x000D_\nb"], [None, None, "=1+1", "c"]]
    workbook(job / "a.xlsx", [["Sales"], header, *rows])
    template = "--template={day} {price} {count} {note}"
    told = job.run("--input-prompts=a.xlsx", template, OUT, status=1).stderr
    assert [prompt for prompt, _ in client.calls] == ["1 Feb 2024 $5.00 3 a\nb"]
    assert job.rows()[0]["Count"] == 3
    assert "header is on line 2" in told and "C4 is a formula with no saved value" in told


def test_the_sheet_is_named_or_noted(job):
    workbook(job / "a.xlsx", [["prompt"], ["b"]], [("First", [["prompt"], ["a"]])])
    flags = ("--input-prompts=a.xlsx", OUT)
    assert "reading sheet 'First' of 'First', 'Data'" in job.run(*flags).stderr
    job.run(*flags, "--sheet=Data")
    assert job.rows()[0]["prompt"] == "b"
    assert "the sheets are 'First', 'Data'" in job.run(*flags, "--sheet=x", status=1).stderr
    told = job.run(*flags, "--template={body}", status=1).stderr
    assert "sheet 'Data', line 1: no column 'body'" in told


def test_a_shards_faults_name_it_and_its_pictures_lie_beside_it(job, client):
    for name in "ab":
        (job / name).mkdir()
        (job / name / "p.png").write_text(name)
        job.jsonl([{"prompt": name, "image": "p.png"}, "{broken"], f"{name}/rows.jsonl")
    told = job.run("--input-prompts=*/rows.jsonl", OUT, status=1).stderr
    assert "(line 2 of b/rows.jsonl) failed" in told
    assert [options["images"] for _, options in client.calls] == [[b"a"], [b"b"]]


def test_results_among_the_shards_are_no_input_and_a_shard_is_never_overwritten(job):
    job.jsonl(ROWS)
    job.run("--input-prompts=.", OUT, "--limit=2")
    assert "2 rows to keep and 1 to do" in job.run("--input-prompts=.", OUT, "--resume").stderr
    told = job.run("--input-prompts=.", "--results-file=in.jsonl", status=1).stderr
    assert "would overwrite the input" in told


def test_a_folder_of_no_or_several_formats_asks_for_a_pattern(job):
    assert "no file of a known format" in job.run("--input-prompts=.", status=1).stderr
    assert "no file matches *.csv" in job.run("--input-prompts=*.csv", status=1).stderr
    job.jsonl(ROWS)
    job.prompts("a", "notes.txt")
    assert "mixes formats" in job.run("--input-prompts=.", status=1).stderr


def test_sharegpt_turns_are_messages_without_the_last_answer(job, client):
    turns = [("system", "s"), ("human", "a"), ("gpt", "b"), ("human", "c"), ("gpt", "d")]
    chats = [turns, [("gpt", "d")], [("narrator", "d")]]
    job.jsonl({"conversations": [{"from": f, "value": v} for f, v in chat]} for chat in chats)
    told = job.run("--input-prompts=in.jsonl", OUT, status=1).stderr
    [(messages, _)] = client.calls
    assert [(each["role"], each["content"]) for each in messages] == [
        *(("system", "s"), ("user", "a"), ("assistant", "b"), ("user", "c"))
    ]
    assert all(words in told for words in ("is left out", "no human turn", "'narrator'"))


FIELDS = {"turns": ["a", "b"], "meta": {"Title": "t", "tags": [{"x": 1}]}, "none": None}
FIELDS |= {"cell": '{"k": ["v"]}', "a.b": "whole", "a": {"b": "part"}}


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{turns[0]} {turns[-1]}", "a b"),
        ("{meta.title} {meta[title]} {meta.tags[0].x} {meta.tags}", 't t 1 [{"x":1}]'),
        ("{cell.k[0]}{none.k}", "v"),
        ("{a.b} {a[b]}", "whole part"),
    ],
)
def test_a_template_reaches_into_lists_and_objects(template, expected):
    assert PromptTemplate(template).render(FIELDS) == expected


@pytest.mark.parametrize("name", ["turns[2]", "turns.x", "meta.author", "turns[0][0]"])
def test_a_missing_part_fails_the_row_by_name(name):
    with pytest.raises(RowError) as raised:
        PromptTemplate("{" + name + "}").render(FIELDS)
    assert repr(name) in str(raised.value)
