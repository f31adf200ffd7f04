"""The benchmarks' checks must be able to fail."""

import pytest

from benchmarks.serving import report
from benchmarks.serving.tournament import compare_texts
from benchmarks.soak import openai_load
from benchmarks.soak.ledger import ANSWERED, LEFT, UNAVAILABLE, Case, Ledger
from benchmarks.soak.memory import is_level

CASE = Case("one, two,", None, " three, four")


def judged(ledger, text, *endings):
    with ledger.request("kind", CASE, ANSWERED, LEFT) as entry:
        entry.text = text
        entry.endings += endings
    return list(ledger.violations)


@pytest.mark.parametrize(
    ("text", "endings", "violations"),
    [
        (" three, four", [ANSWERED], []),
        (" three", [LEFT], []),
        (" three", [ANSWERED], ["kind: wrong text"]),
        (" five", [LEFT], ["kind: wrong text"]),
        (" three, four", [], ["kind: 0 endings"]),
        (" three, four", [ANSWERED, UNAVAILABLE], ["kind: 2 endings"]),
        ("", [UNAVAILABLE], ["kind: ended as UNAVAILABLE"]),
    ],
)
def test_the_soak_wants_one_ending_and_the_requests_own_text(text, endings, violations):
    assert judged(Ledger(), text, *endings) == violations


def test_an_outage_excuses_only_unavailable_and_only_while_it_lasts():
    ledger = Ledger()
    ledger.begin_outage()
    assert judged(ledger, " three", UNAVAILABLE) == []
    assert judged(ledger, "", "INTERNAL") == ["kind: ended as INTERNAL"]
    ledger.end_outage(grace=0)
    assert "kind: ended as UNAVAILABLE" in judged(ledger, "", UNAVAILABLE)


def test_memory_may_grow_only_while_warming_up():
    assert is_level([900, 1000, 1002])
    assert not is_level([1000, 1020, 1040])


def test_differing_texts_are_wrong_in_float32_and_only_counted_below_it():
    expected, texts = ["a", "b"], ["a", "c"]
    assert compare_texts(texts, expected, is_exact=True) == {"same_text": 0.5, "wrong_text": True}
    assert compare_texts(texts, expected, is_exact=False) == {"same_text": 0.5, "wrong_text": False}
    assert not compare_texts(expected, expected, is_exact=True)["wrong_text"]
    assert compare_texts(["", ""], ["", ""], is_exact=False)["wrong_text"]


def test_each_row_is_held_against_the_peer_with_like_pieces():
    def run(contender, speed):
        cell = {"streams": 256, "streamed": True, "adapters": [], "requests": 1, "max_tokens": 1}
        cell |= {"prompt_words": 0, "route": "completions", "sampled": False, "context_words": 0}
        figures = {"seconds": 1 / speed, "tokens_per_second": speed, "same_text": 1}
        rest = {"wrong_text": False, "cpu_seconds": {}, "peak_mib": {}}
        return {"contender": contender, **cell, **figures, **rest}

    speeds = {"vllm-serve": 100, "vllm-serve-8": 400, "gateway-1": 150, "gateway": 300}
    suite = {"model": "tiny", "tuning": "matched", "runs": [*map(run, speeds, speeds.values())]}
    suite |= {"settings": {}, "env": {}, "dtypes": {}, "ready_seconds": {}}
    text = report.render({"command": "", "machine": "", "runtime": "", "suites": [suite]})
    assert "| Gateway, one token a piece | 150 | 150 | 1.50 of `vllm serve` |" in text
    assert "| 300 | 3.00 of `vllm serve`; 0.75 of `vllm serve --stream-interval 8` |" in text


def chunk(text, finish_reason=None, id="one"):
    return {"id": id, "choices": [{"text": text, "finish_reason": finish_reason}]}


@pytest.mark.parametrize(
    ("after_the_kill", "violations"),
    [
        (chunk(" four", "length"), []),
        (chunk(" three, four", "length"), ["kind: wrong text"]),
        (chunk("", "length"), ["kind: wrong text"]),
        (chunk(" four", "length", id="two"), ["kind: several ids"]),
        ({"error": {"code": "engine_stopped"}}, ["kind: ended as UNAVAILABLE"]),
    ],
)
def test_no_outage_excuses_an_openai_stream(after_the_kill, violations):
    ledger, route = Ledger(), openai_load.ROUTES["/v1/completions"]
    with ledger.request("kind", CASE) as entry:
        entry.outlives_kills = True
        openai_load.add_event(entry, route, chunk(" three,"))
        ledger.begin_outage()
        openai_load.add_event(entry, route, after_the_kill)
    assert (list(ledger.violations), ledger.caught_midway) == (violations, {"kind": 1})


@pytest.mark.parametrize(("waited", "violations"), [(11, 0), (1, 1)])
def test_only_a_late_refusal_may_come_as_an_event(waited, violations):
    ledger, route = Ledger(), openai_load.ROUTES["/v1/completions"]
    with ledger.request("kind", CASE, *openai_load.REFUSED) as entry:
        entry.began -= waited
        openai_load.add_event(entry, route, {"error": {"type": "invalid_request_error"}})
    assert ledger.violations.total() == violations
