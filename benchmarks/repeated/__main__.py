"""What is gained where work repeats itself, and lost where it does not.

SmolLM2-135M has nothing set. The text is Python's language reference. It exits 1 on a miss.
"""

import argparse
import sys

from benchmarks.common import prepare_process, print_targets
from benchmarks.repeated import drafts, jobs, sleep

PARTS = {"drafts": drafts.against_llama_cpp, "prose": drafts.prose, "sleep": sleep.first_token}
PARTS |= {"order": jobs.shuffled, "unrelated": jobs.unrelated}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.repeated", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parts = parser.parse_args().parts
    prepare_process()
    return 0 if print_targets(*(figure for name in parts for figure in PARTS[name]())) else 1


if __name__ == "__main__":
    sys.exit(main())
