"""The labels among which a model that generates text is to choose."""

from collections import Counter
from typing import Any, Final

from triton_vllm_protocol.values import brief, fault_in, list_of, refusal, string

_MOST_LABELS: Final = 1024
_listed: Final = list_of(string(1, 1024), _MOST_LABELS, shortest=1)


def read_labels(name: str, value: Any) -> list[str]:
    labels = _listed(name, value)
    if blank := next((each for each in labels if each != each.strip()), None):
        raise refusal(f"each of {name}", "free of blanks at its ends", blank)
    [(commonest, count)] = Counter(labels).most_common(1)
    if count > 1:
        raise fault_in(name, f"has {brief(commonest)} twice")
    return labels
