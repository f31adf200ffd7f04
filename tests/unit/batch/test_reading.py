"""A file as people save it gives the same rows as a clean one, or a message that says why not."""

# ruff: noqa: RUF001 (other alphabets are the point)

import csv
import datetime
import io
import json
from contextlib import closing
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from triton_vllm_client.batch.errors import JobError
from triton_vllm_client.batch.reading.formats import read_records
from triton_vllm_client.batch.reading.records import Reading
from triton_vllm_client.batch.reading.spool import Spool
from triton_vllm_client.batch.running.requests import RequestBuilder
from triton_vllm_client.batch.settings import JobSettings

PROMPTS = ["Café “déjà vu”, please", "two\nlines; one cell", 'say "hi"']
CSV = 'id,prompt\n1,"Café “déjà vu”, please"\n2,"two\nlines; one cell"\n3,"say ""hi"""\n'


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reading")

    def read(name, data, notes=None, template=None, format=None, encoding=None):
        (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        requests = RequestBuilder(JobSettings(template=template), Path())
        note = ([] if notes is None else notes).append
        records = read_records(
            str(folder / name), Reading(requests.check_columns, note, format, encoding)
        )
        with closing(Spool(records, None)) as spool:
            return list(spool)

    return read


def prompts(records):
    requests = RequestBuilder(JobSettings(), Path())
    return [record.fault or requests.text_of(record) for record in records]


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_every_encoding_and_line_end_gives_the_same_prompts(read, encoding, line_end):
    files = {
        "a.TXT": ("Café “crème”\n\n  \n last ", ["Café “crème”", " last "]),
        "a.Csv": (CSV, PROMPTS),
        "a.JSONL": (
            "\n".join(json.dumps({"prompt": p}, ensure_ascii=False) for p in PROMPTS),
            PROMPTS,
        ),
    }
    for name, (text, expected) in files.items():
        assert prompts(read(name, text.replace("\n", line_end).encode(encoding))) == expected


def test_only_real_line_ends_split_prompts(read):
    prompt = "a\u2028b\u2029c\x85d\x0be\x0cf\x1cg"
    assert prompts(read("a.txt", prompt + "\n")) == [prompt]
    assert prompts(read("a.csv", f"prompt\n{prompt}\n")) == [prompt]


@pytest.mark.parametrize(
    "text",
    [
        CSV.replace("id,prompt", " ID , Prompt "),
        CSV.replace("id,prompt", "id;prompt").replace(',"', ';"'),
        CSV.replace("id,prompt", "id\tprompt").replace(',"', '\t"'),
        CSV.replace("id,prompt", "id, prompt").replace(',"', ', "'),
        CSV.replace("id,prompt", "id,prompt,").replace('"\n', '",\n') + ",,\n,,\n",
        CSV.replace("\n2,", "\n\n   \n2,"),
        "Questions for May,\n,\n" + CSV,
        "# Exported: today\n# Source: a, b\n" + CSV,
        "Prompt\n" + CSV,
        '"A title with one quote\n' + CSV.replace("id,prompt", '"id","prompt"'),
        "sep=;\n" + CSV.replace("id,prompt", "id;prompt").replace(',"', ';"'),
    ],
)
def test_a_table_is_read_however_it_is_laid_out(read, text):
    records = read("a.csv", text)
    assert prompts(records) == PROMPTS
    assert [list(record.fields.values())[:-1] for record in records] == [["1"], ["2"], ["3"]]


def test_separators_in_a_columns_name_do_not_mislead(read):
    assert prompts(read("a.csv", '"prompt","a;b;c;d"\nx,y\n')) == ["x"]
    assert prompts(read("a.csv", "prompt;a, b, c, d\nx;y\n")) == ["x"]


def test_every_guess_about_a_table_is_reported(read):
    notes = []
    read("a.csv", "Title\nprompt,note\ncafé\n".encode("cp1252"), notes)
    assert [note.split(": ")[1][:24] for note in notes] == [
        "not UTF-8, so read as cp",
        "the header is on line 2;",
        "line 3 has 1 of 2 cells;",
    ]


def test_a_table_copied_with_its_fence_has_no_row_for_it(read):
    assert prompts(read("a.csv", "```csv\nprompt,id\na,1\nb,2\n```\n")) == ["a", "b"]
    assert prompts(read("a.csv", "prompt\na\n```\n")) == ["a", "```"]


def test_a_trailing_space_is_kept_and_reported_once(read):
    notes = []
    assert prompts(read("a.txt", "a\nb \nc \n", notes)) == ["a", "b ", "c "]
    assert ["line 2 ends in a space" in note for note in notes] == [True]


def test_a_single_column_keeps_its_separators_and_quotes(read):
    text = 'prompt\none, two; three\n"quoted, too"\n"Hi," she said\n'
    assert prompts(read("a.csv", text)) == ["one, two; three", "quoted, too", '"Hi," she said']


def test_unquoted_tsv_keeps_its_quotes(read):
    assert prompts(read("a.tsv", 'id\tprompt\n1\t"Hi," she said\n')) == ['"Hi," she said']


def test_a_broken_line_of_a_table_fails_alone(read):
    records = read("a.csv", 'id,prompt\n1,a, b\n2,"x" y\n3,fine\n')
    assert [record.line for record in records] == [2, 3, 4]
    assert "3 cells under 2 columns" in records[0].fault
    assert "closing quote" in records[1].fault
    assert prompts(records[2:]) == ["fine"]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", 'id,prompt\n1,ok\n2,"open\n3,next\n', "line 3: a quote opens"),
        ("a.csv", 'id,prompt\n1,"open\n2,"next"\n', "line 2: a quote opens"),
        ("a.csv", "prompt,Prompt \na,b\n", "line 1: two columns are named"),
        ("a.csv", "Title\nid,body\n1,a\n", "line 2: no 'prompt' .*'id', 'body'.*--template"),
        ("a.jsonl", '\n{\n"prompt": "a"}', "line 2: .*jq -c"),
        ("a.csv", b"PK\x03\x04\x14\x00", "workbook"),
        ("a.jsonl", b"\x1f\x8b\x08\x00", "compressed"),
        ("a.parquet", b"not parquet", "not readable as Parquet"),
        ("a.txt", "abc".encode("utf-16") + b"\x00", "not utf-16"),
    ],
)
def test_what_is_ambiguous_stops_with_the_cause_and_line(read, name, data, message):
    with pytest.raises(JobError, match=message):
        read(name, data)


def test_a_broken_json_line_fails_alone(read):
    lines = [
        '"bare"',
        "{broken",
        "7",
        "[" * 100_000,
        '{"prompt": "\\ud83d"}',
        '{"prompt": "b", "x": NaN, "y": Infinity}',
    ]
    records = read("a.jsonl", "\n".join(lines))
    assert [record.fields for record in records if not record.fault] == [
        {"prompt": "bare"},
        {"prompt": "b", "x": None, "y": "Infinity"},
    ]
    causes = ["not valid JSON", "JSON object", "nests deeper", "half a character"]
    assert all(cause in record.fault for cause, record in zip(causes, records[1:5], strict=True))


def test_parquet_cells_become_json(read):
    row = {"prompt": "a", "day": datetime.date(2024, 2, 1), "image": {"bytes": b"hi", "path": "p"}}
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), buffer)
    [record] = read("a.PARQUET", buffer.getvalue())
    picture = "data:application/octet-stream;base64,aGk="
    assert record.fields == {"prompt": "a", "day": "2024-02-01", "image": picture}


cells = st.text(
    st.characters(max_codepoint=0xD7FF, exclude_characters="\r\ufeff") | st.sampled_from(',;"\t\n ')
)


@given(st.lists(st.tuples(cells.filter(str.strip), cells), min_size=1), st.sampled_from(",;\t|"))
def test_whatever_a_csv_writer_saves_is_read_back(read, rows, separator):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=separator).writerows([("prompt", "note"), *rows])
    assert [tuple(record.fields.values()) for record in read("a.csv", buffer.getvalue())] == rows


@given(
    st.sampled_from(["a.txt", "a.csv", "a.tsv", "a.jsonl"]),
    st.lists(st.binary(max_size=4) | st.sampled_from([b"prompt", b",", b'"', b"\n", b"{", b"\t"])),
)
def test_any_bytes_give_rows_in_order_or_a_message(read, name, pieces):
    try:
        lines = [record.line for record in read(name, b"".join(pieces))]
    except JobError as error:
        assert name in str(error)
    else:
        assert lines == sorted(set(lines))


SENTENCES = [
    ("Proszę o krótką odpowiedź.", "cp1250"),
    ("Lütfen kısa bir yanıt verin. Teşekkürler, sağ olun.", "cp1254"),
    ("Ответьте, пожалуйста, кратко.", "cp1251"),
    ("短くお答えください。", "cp932"),
    ("Un naïve résumé, s’il vous plaît.", "cp1252"),
    ("It’s 5 € – or 25°C", "cp1252"),
]


@pytest.mark.parametrize(("sentence", "encoding"), SENTENCES)
@pytest.mark.parametrize("repeats", [1, 300])
def test_a_code_page_is_found_and_named(read, sentence, encoding, repeats):
    expected = [sentence] * repeats
    data, notes = "\n".join(expected).encode(encoding), []
    assert prompts(read("a.txt", data, notes)) == expected
    [note] = notes
    assert f"read as {encoding}" in note and "--encoding" in note


def test_the_named_encoding_wins_with_no_note(read):
    notes = []
    assert prompts(read("a.txt", "é".encode(), notes, encoding="cp1252")) == ["Ã©"]
    assert notes == []


@pytest.mark.parametrize(
    "line",
    ["\x1b[31mred\x07", "~{<:Ky2;S{#~}", "a\0b", '<meta charset="koi8-r"> é', "é" * 600_000],
    ids=lambda line: line[:8].encode("unicode_escape"),
)
def test_utf_8_is_never_taken_for_another_encoding(read, line):
    notes = []
    assert prompts(read("a.txt", f"first line\n{line}\n", notes)) == ["first line", line]
    assert notes == []


def test_a_change_of_encoding_far_into_a_file_stops_at_its_line(read):
    data = ("é" * 5000 + "\n").encode() * 300 + "café au lait\n".encode("cp1252")
    with pytest.raises(JobError, match=r"line 301 is not utf-8.*--encoding"):
        read("a.txt", data)


@pytest.mark.parametrize(
    "rows",
    [
        ["prompt, then answer"],
        ["prompt, then answer", "one, two"],
        ["prompt;answer", "a", "b"],
        ["messages|prompt"],
    ],
)
def test_a_first_row_that_looks_like_a_header_is_not_lost(read, rows):
    notes = []
    assert prompts(read("a.csv", "\n".join(["prompt", *rows]), notes)) == rows
    assert ["line 2 is read as a row" in note for note in notes] == [True]


@pytest.mark.parametrize(
    ("text", "template", "kind"),
    [
        ("id\tprompt\n1\ta\n", None, "tsv"),
        ("id\tbody\n1\ta\n", None, "tsv"),
        ("\nID;Prompt\n1;a\n", None, "csv"),
        ("prompt\na\n", None, "csv"),
        ("id,body\n1,a\n", "{body}", "csv"),
        ('{"prompt": "a"}\n', None, "jsonl"),
    ],
)
def test_a_text_file_that_looks_like_data_gets_a_note(read, text, template, kind):
    notes = []
    assert prompts(read("a.txt", text, notes, template)) == text.strip().split("\n")
    assert [f"--input-format {kind}" in note for note in notes] == [True]
    read("a.txt", text, notes, template, format="text")
    read("a.txt", "Hello, write a prompt\n" + text, notes, template)
    assert len(notes) == 1


def test_letters_at_the_end_of_a_long_line_are_read_as_utf8(read):
    line = "x" * 250_000 + SENTENCES[0][0]
    assert prompts(read("a.txt", line.encode())) == [line]
