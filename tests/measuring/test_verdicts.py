"""The benchmarks' checks must be able to fail."""

import pytest

from benchmarks.serving import targets
from benchmarks.serving.tournament import compare_texts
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


def test_targets_compare_the_fastest_runs_and_omit_what_was_not_run():
    def run(contender, seconds, first_token):
        cell = {"streams": 256, "streamed": True, "adapters": [], "max_tokens": 128}
        figures = {"seconds": seconds, "tokens_per_second": 600 / seconds}
        return {"contender": contender, "first_token_ms": [first_token, 999], **cell, **figures}

    runs = [run("sdk", 9, 100), run("sdk", 3, 300), run("vllm-serve", 6, 500)]
    assessed = targets.assess([{"model": "tiny", "tuning": "matched", "runs": runs}])
    assert [(target.what, target.measured, target.met) for target in assessed] == [
        ("SDK / `vllm serve`", 2, True),
        ("First token, SDK / `vllm serve`", 0.6, False),
    ]
