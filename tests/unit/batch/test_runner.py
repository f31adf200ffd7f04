"""The loop that `llm-client`, `map` and the Batch API share."""

import asyncio

import pytest

from triton_vllm_client.batch.running.runner import run_rows


async def numbers(count):
    for number in range(count):
        yield number


async def test_each_row_is_answered_once_a_few_at_a_time_and_saved_after_the_last():
    open_rows, most, answered, saved = set(), [], [], []

    async def answer(row):
        open_rows.add(row)
        most.append(len(open_rows))
        await asyncio.sleep(0)
        open_rows.remove(row)
        answered.append(row)

    async def save():
        saved[:] = answered
        return True

    await run_rows(numbers(50), answer, save, concurrency=4, save_seconds=60)
    assert (sorted(saved), max(most)) == (list(range(50)), 4)


@pytest.mark.parametrize("ending", ["save says so", "save fails", "a row fails"])
async def test_an_early_end_leaves_no_row_running(ending):
    async def answer(row):
        if ending == "a row fails" and row == 3:
            raise KeyError
        await asyncio.Event().wait()

    async def save():
        if ending == "save fails":
            raise KeyError
        return ending != "save says so"

    before = asyncio.all_tasks()
    (outcome,) = await asyncio.gather(
        run_rows(numbers(50), answer, save, 8, 0.01), return_exceptions=True
    )
    assert type(outcome) is (type(None) if ending == "save says so" else KeyError)
    assert asyncio.all_tasks() == before


@pytest.mark.parametrize(("max_running", "opened"), [(8, 512), (1024, 2048)])
def test_twice_as_many_rows_are_open_as_the_replicas_can_run(job, client, max_running, opened):
    async def count():
        await asyncio.sleep(0.2)
        counts.append(len(client.calls))

    counts, client.max_running = [], max_running
    client.script = dict.fromkeys(job.prompts([str(row) for row in range(2100)]), count)
    job.run()
    assert counts[0] == opened
