"""Groups a suite's runs by cell and contender."""

from benchmarks.serving.suites import CONTENDERS
from benchmarks.serving.tournament import describe


def by_cell(suite):
    """`{cell's description: {contender: its runs, fastest first}}`.

    The fastest run stands for a contender, because a shared machine's noise only slows things.
    """
    cells = {describe(run): {} for run in suite["runs"]}
    fastest_first = sorted(suite["runs"], key=lambda run: run["seconds"])
    for name in CONTENDERS:
        for run in fastest_first:
            if run["contender"] == name:
                cells[describe(run)].setdefault(name, []).append(run)
    return cells


def title(suite):
    names = {"tiny": "One-layer model", "smollm": "SmolLM2-135M", "smollm-360": "SmolLM2-360M"}
    names["tiny-parsers"] = "One-layer model with a tool and a reasoning parser"
    model = names.get(suite["model"], suite["model"])
    tuning = {
        "matched": "the same engine settings",
        "untuned": "nothing tuned",
        "attached": "a running server",
    }
    return f"{model}, {tuning[suite['tuning']]}"
