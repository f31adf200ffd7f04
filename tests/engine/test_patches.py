"""The changes to vLLM that no answer would show, since they save time or keep the loop free."""

import json

import pytest

from tests.support.runtime import run_script
from tests.support.weights import tiny_weights


@pytest.fixture(scope="module")
def found():
    lines = run_script("patched_engine.py", tiny_weights(), OMP_NUM_THREADS="1")
    return json.loads(next(each for each in lines if each.startswith("{")))


def test_blocks_are_sought_only_at_their_edges_and_are_still_cached(found, reference):
    slots = found["decode_slots"]
    assert slots["searches"] <= 2 * (402 // 128 + 1) and slots["cached"] == 384
    assert slots["tokens"] == reference.greedy([0, 9], 400, model="tiny").token_ids


def test_a_grammar_is_checked_by_us_and_no_longer_on_the_loop(found):
    assert found["grammar_check"] == [True, False, True]


def test_a_small_request_is_rendered_at_once_and_a_heavy_one_apart(found):
    small, heavy = found["renderer_threads"]
    assert small == "MainThread" and heavy.startswith("heavy")


def test_the_core_is_forked_if_that_is_safe_at_the_moment(found):
    assert found["fork_core"] == ["spawn", "fork", "spawn"]


def test_the_cache_dir_of_a_gpu_names_what_vllm_has(found):
    expected = ["OffloadingConnector", "TieringOffloadingSpec", "FileSystemTierManager"]
    assert found["offloading"] == expected


def test_our_worker_finds_all_that_it_uses_of_vllm(found):
    assert found["cpu_internals"] == []
