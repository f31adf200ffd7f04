"""What five labels cost beside one, on new prompts of 288 to 318 tokens. It exits 1 on a miss.

A label's later tokens find the prompt in the cache only up to its last whole block, and each step
reads the rest again. So the cost depends on the prompt's length, which varies here by a block.
"""

import argparse
import random
import statistics
import sys
import time

from benchmarks.common import prepare_process, print_targets
from benchmarks.perplexity import passages
from tests.support.server import Model, Server
from tests.support.weights import SMOLLM
from triton_vllm_client import SyncClient

LENGTHS, ROUNDS, TARGET = range(288, 320, 3), 2, 1.5
LABELS = {
    "One word each": ["sports", "politics", "science", "business", "culture"],
    "Two or three words": ["very bad", "rather bad", "neither", "rather good", "very good indeed"],
    "Long, with no shared beginning": [
        *("billing and payment questions", "delivery or shipping problems"),
        *("account access and login", "product defects or damage", "something else entirely"),
    ],
}


def main():
    argparse.ArgumentParser("python -m benchmarks.labels", description=__doc__).parse_args()
    prepare_process()
    figures, choose = [], random.Random(0)
    with Server({"vllm_model": Model({"model": SMOLLM})}) as server:
        client = SyncClient(server.grpc)
        text = client.tokenize(" ".join(passages(4))).token_ids

        def seconds(length, labels):
            prompt, began = choose.sample(text, length), time.perf_counter()
            client.classify(prompt, labels=labels)
            return time.perf_counter() - began

        for name, labels in LABELS.items():
            pairs = []
            for length in LENGTHS:
                runs = [
                    (seconds(length, labels), seconds(length, labels[:1])) for _ in range(ROUNDS)
                ]
                pairs.append([1000 * min(side) for side in zip(*runs, strict=True)])
            mean = map(statistics.fmean, zip(*pairs, strict=True))
            worst = max(pairs, key=lambda pair: pair[0] / pair[1])
            figures.append((f"{name}, ms at 300", *pairs[LENGTHS.index(300)], "at most", TARGET))
            figures.append((f"{name}, mean", *mean, "at most", TARGET))
            figures.append((f"{name}, at the worst length", *worst, "at most", TARGET))
    return 0 if print_targets(*figures) else 1


if __name__ == "__main__":
    sys.exit(main())
