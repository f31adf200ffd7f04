"""Cutting a recording into windows, and timing its words."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from triton_vllm_server.engine.speech.timing import Heard, match, spread
from triton_vllm_server.engine.speech.windows import speech_windows

RATE = 2000


def noise(seconds, level, seed=0):
    return np.random.default_rng(seed).normal(0, level, int(seconds * RATE)).astype(np.float32)


@given(
    st.lists(st.tuples(st.floats(0, 70), st.floats(0.2, 3)), min_size=1, max_size=8),
    st.sampled_from([0, 0.003]),
)
@settings(max_examples=60)
def test_every_sound_is_in_exactly_one_window(bursts, hiss):
    loud = [
        part
        for pause, length in bursts
        for part in (np.zeros(int(pause * RATE)), np.ones(int(length * RATE)), np.zeros(RATE))
    ]
    is_loud = np.concatenate(loud)
    samples = (noise(len(is_loud) / RATE + 1, 1)[: len(is_loud)] * (0.2 * is_loud + hiss)).astype(
        np.float32
    )
    heard = np.zeros(len(samples))
    for window in speech_windows(np.array_split(samples, 37), RATE, 30):
        start = round(window.start * RATE)
        assert window.seconds <= 30 and np.array_equal(
            window.samples, samples[start:][: len(window.samples)]
        )
        heard[start : start + len(window.samples)] += 1
    assert heard.max() == 1 and heard[is_loud == 1].min() == 1


@pytest.mark.parametrize("seconds", [0.01, 5, 30, 95])
def test_silence_and_a_hum_have_no_window(seconds):
    times = np.arange(int(seconds * RATE)) / RATE
    for samples in (times * 0, 0.1 * np.sin(2 * np.pi * 60 * times), noise(seconds, 1e-6)):
        assert list(speech_windows([samples.astype(np.float32)], RATE, 30)) == []


WORDS = st.lists(
    st.sampled_from([" the", " cat", " sat.", " on", " a", " mat!", " -"]), max_size=60
)


@given(WORDS, st.lists(WORDS, max_size=5), st.integers(1, 200))
def test_each_word_is_timed_once_whatever_the_timed_pass_heard(words, segments, moments):
    heard = [Heard(place, place + 1, "".join(each)) for place, each in enumerate(segments)]
    spans = list(match(words, 0, heard))
    sounding = [len(segments) + 0.05 * each for each in range(moments)]
    spans += spread(words, spans[-1].words.stop if spans else 0, sounding)
    assert [word for span in spans for word in words[span.words]] == words
    assert all(span.start <= span.end for span in spans)
    assert all(one.start <= other.start for one, other in itertools.pairwise(spans))


def test_a_misheard_word_does_not_move_a_boundary():
    words = [" We", " are", " going", " home.", " We", " are", " going", " home.", " Bye."]
    heard = [Heard(0, 2, " Were going home"), Heard(5, 7, " We are doing home.")]
    assert [(s.start, s.words) for s in match(words, 0, heard)] == [
        (0, slice(0, 4)),
        (5, slice(4, 8)),
    ]
