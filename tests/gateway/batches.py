"""Batches by OpenAI's official client."""

import json

from tests.support.waiting import wait_until


def submit(client, endpoint, bodies, **fields):
    """Each body's `custom_id` is its place."""
    lines = (
        json.dumps({"custom_id": str(place), "method": "POST", "url": endpoint, "body": body})
        for place, body in enumerate(bodies)
    )
    file = client.files.create(file=("in.jsonl", "\n".join(lines).encode()), purpose="batch")
    return client.batches.create(
        input_file_id=file.id, endpoint=endpoint, completion_window="24h", **fields
    )


def answered(client, batch):
    return client.batches.retrieve(batch.id).request_counts.completed


def ended(client, batch):
    def if_ended():
        now = client.batches.retrieve(batch.id)
        return now if now.status in ("completed", "failed", "cancelled", "expired") else None

    return wait_until(if_ended, "the batch to end", 300)


def answers(client, batch):
    """The replies' bodies, once each request has had exactly one, and a good one."""
    batch = ended(client, batch)
    assert batch.status == "completed", batch.errors
    assert not batch.error_file_id, client.files.content(batch.error_file_id).text[:2000]
    lines = list(map(json.loads, client.files.content(batch.output_file_id).content.splitlines()))
    assert [int(line["custom_id"]) for line in lines] == list(range(batch.request_counts.total))
    return [line["response"]["body"] for line in lines]
