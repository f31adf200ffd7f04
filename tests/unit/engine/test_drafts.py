"""What is drafted, and when it pays."""

import random

import pytest

from triton_vllm_server.engine.scheduling.drafts import (
    MOST_DRAFTS,
    Repetitions,
    floor_of_worth,
    paying,
)


def steps_and_rows(prompt, answer, due, overhead=20):
    """To make the answer in steps that have `due` rows without its drafts."""
    repetitions, made, steps, rows = Repetitions(prompt), 0, 0, 0
    while made < len(answer):
        offer = list(repetitions.drafts(floor_of_worth(due, overhead)))
        assert len(offer) <= MOST_DRAFTS
        drafts = paying({0: offer}, due, overhead, room=64).get(0, [])
        hits = next(
            (at for at, each in enumerate([*drafts, -1]) if [each] != answer[made + at :][:1])
        )
        repetitions.extend(answer[made : made + hits + 1])
        made, steps, rows = made + hits + 1, steps + 1, rows + len(drafts) + 1
    return steps, rows


@pytest.mark.parametrize("seed", range(10))
def test_an_edited_copy_takes_few_steps(seed):
    draw = random.Random(seed)
    text = [draw.randrange(200_000) for _ in range(300)]
    edited = [1 if place % 70 == 69 else token for place, token in enumerate(text)]
    steps, rows = steps_and_rows(text, edited, due=1)
    assert steps < 300 / 5 and rows < 300 * 1.5


@pytest.mark.parametrize("seed", range(10))
def test_text_that_only_seems_to_repeat_wastes_little_and_under_load_nothing(seed):
    draw = random.Random(seed)
    prompt, answer = ([draw.randrange(30) for _ in range(600)] for _ in range(2))
    steps, rows = steps_and_rows(prompt, answer, due=1, overhead=20)
    assert 20 * steps + rows < 1.03 * 21 * 600
    assert steps_and_rows(prompt, answer, due=64) == (600, 600)


def test_the_likeliest_drafts_get_the_room():
    offers = {"a": [(1, 0.9), (2, 0.5), (3, 0.01)], "b": [(4, 0.8), (5, 0.7)]}
    assert paying(offers, due=2, overhead=20, room=3) == {"a": [1], "b": [4, 5]}
    assert paying(offers, due=2, overhead=20, room=9) == {"a": [1, 2], "b": [4, 5]}
    assert paying(offers, due=200, overhead=20, room=9) == {}
