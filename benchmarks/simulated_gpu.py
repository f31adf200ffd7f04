"""What taking turns costs on a simulated GPU, and what the queue costs on this processor."""

import json

from benchmarks.common import markdown_table, prepare_process
from tests.support.runtime import run_script
from tests.support.weights import tiny_weights

if __name__ == "__main__":
    prepare_process()
    lines = run_script("simulated_gpu.py", tiny_weights(), OMP_NUM_THREADS="1")
    found = json.loads(next(each for each in lines if each.startswith("{")))
    rows = [
        [name, f"{each['share']:.1%}", f"{1000 * each['longest_step']:.0f} ms"]
        for name, each in found["loads"].items()
    ]
    print(markdown_table(["Simulated", "64 callers against one", "Longest shared step"], rows))
    print(f"\nWith 1,000 callers the queue takes {found['queue_ms']:.3f} ms a step.")
