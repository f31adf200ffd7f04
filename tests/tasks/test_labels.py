"""Labels by their whole likelihood, against transformers."""

import json
import math

import pandas
import pytest

from tests.batch.support import Folder
from triton_vllm_client import InvalidArgumentError

PROMPT = "Review: The soup was cold and the waiter was rude.\nVerdict:"
LABELS = ["good", "very good", "very bad", "unappetising", "3.5"]
CHAT = [{"role": "user", "content": PROMPT}]


def likelihood(reference, prompt, ending, **adapter):
    before = reference.token_ids(prompt)
    after = reference.token_ids(ending)
    return sum(reference.prompt_logprobs(before + after, **adapter)[len(before) :])


@pytest.mark.parametrize(
    ("prompt", "lora"), [(PROMPT, None), (PROMPT + " ", None), (PROMPT, "alpha"), (CHAT, None)]
)
async def test_each_label_has_the_likelihood_of_all_its_tokens(sdk, reference, prompt, lora):
    found = await sdk.classify(prompt, labels=LABELS, lora=lora)
    plain, blank = (CHAT, "") if prompt is CHAT else (PROMPT, " ")
    exact = [likelihood(reference, plain, blank + each, lora=lora) for each in LABELS]
    assert found.logprobs == pytest.approx(exact, abs=2e-3)
    odds = list(map(math.exp, exact))
    assert found.probabilities == pytest.approx([each / sum(odds) for each in odds], abs=1e-3)
    assert (found.label, found.probability) == (
        LABELS[odds.index(max(odds))],
        max(found.probabilities),
    )


async def test_a_label_gets_no_credit_for_one_that_it_begins(sdk, reference):
    prompt, labels = "The Statue of Liberty is in", ["New", "New York", "New York City"]
    new, york, city = (math.exp(likelihood(reference, prompt, f" {each}")) for each in labels)
    found = await sdk.classify(prompt, labels=labels)
    assert list(map(math.exp, found.logprobs)) == pytest.approx(
        [new - york, york - city, city], abs=1e-3
    )
    assert found.label != "New"


async def test_more_labels_than_vllm_lists_at_once(sdk, reference):
    labels = [f"{first}{second}" for first in "abcdefghijklmnop" for second in "abcdefghijklmnop"]
    labels = [f"{each}." for each in labels]
    found = await sdk.classify(PROMPT, labels=labels)
    assert found.logprobs[-1] == pytest.approx(likelihood(reference, PROMPT, " pp."), abs=2e-3)


async def test_the_prompt_is_read_once(sdk):
    prompt, before = "Once more. " * 100 + PROMPT, await sdk.status()
    await sdk.classify(prompt, labels=LABELS)
    after, length = await sdk.status(), len((await sdk.tokenize(prompt)).token_ids)
    asked = after.prefix_cache_queries - before.prefix_cache_queries
    assert length <= asked - (after.prefix_cache_hits - before.prefix_cache_hits) < 2 * length


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"labels": ["a", "a"]}, "labels has 'a' twice"),
        ({"labels": ["a", ""]}, r"labels\[1\]"),
        ({"labels": "a,b"}, "a list of strings"),
        ({"labels": ["a"], "model": "embedder"}, "needs one that generates text"),
    ],
)
async def test_bad_labels_are_named(sdk, options, named):
    with pytest.raises(InvalidArgumentError, match=named):
        await sdk.classify(PROMPT, **options)


async def test_a_job_and_map_give_the_same_columns_and_report(stack, sdk, tmp_path):
    table = pandas.DataFrame(
        {"body": ["I love it!", "It is awful.", "Lovely."], "label": ["good", "Bad", None]}
    )
    table.to_csv(tmp_path / "in.csv", index=False)
    job, template, reports = Folder(tmp_path, stack.grpc), "{body} That is", []
    flags = ("--input-prompts=in.csv", "--results-file=out.csv", f"--template={template}")
    done = job.run(*flags, "--labels=good, bad", "--expected=label", "-l", "alpha", "--compare")
    options = {"labels": ["good", "bad"], "expected": "label", "lora": "alpha", "compare": True}
    mapped = await sdk.map(table, template=template, on_report=reports.append, **options)
    written = pandas.read_csv(tmp_path / "out.csv")
    assert (
        list(written) == list(mapped) and list(mapped["lora_name"].fillna("")) == ["", "alpha"] * 3
    )
    first = await sdk.classify("I love it! That is", labels=["good", "bad"])
    for each in (written, mapped):
        assert list(each.iloc[0][["probabilities.good", "probabilities.bad"]]) == pytest.approx(
            first.probabilities
        )
    right = (mapped["label"] == mapped["input_label"].str.lower()).to_numpy()
    saved = json.loads((tmp_path / "out.csv.job.report.json").read_text())
    counts = [(2, right[::2].sum()), (2, right[1::2].sum())]
    assert [(each["rows"], each["right"]) for each in saved["scores"]] == counts
    assert [(each.rows, each.right) for each in reports[0].scores] == counts
    assert "label: alpha is" in done.stdout and "could be chance" in done.stdout
