"""Runs our patches of vLLM's CPU step beside plain formulas and vLLM's, and prints the errors."""

import json
from types import SimpleNamespace

import torch
from vllm.platforms import current_platform
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

from triton_vllm_server.engine.patches import cpu_lora, cpu_nucleus


def error(found, exact):
    assert found.shape == exact.shape
    return float((found - exact).norm() / exact.norm())


def nuclei():
    """How many rows keep other tokens than vLLM's sort does, and how many needed that sort."""
    sorted_rows, differing = [], 0

    def by_sorting(logits, k, p):
        sorted_rows.append(len(logits))
        return apply_top_k_top_p_pytorch(logits, k, p)

    def pick(*values):
        return torch.tensor(values)[torch.randint(len(values), (100,))]

    for has_k in (False, True):
        logits = (torch.randn(100, 3000) * pick(0.5, 4, 6, 8)[:, None]).double()
        logits[:10, 7:] = -torch.inf  # as under a grammar
        k = pick(1, 40, 255, 256, 1000, 3000, 3000) if has_k else None
        p = pick(0.01, 0.5, 0.9, 0.95, 1).double()
        expected = apply_top_k_top_p_pytorch(logits.clone(), k, p)
        differing += int(
            (cpu_nucleus.keep_likeliest(logits, k, p, by_sorting) != expected).any(1).sum()
        )
    return {"rows": 200, "differing": differing, "sorted": sum(sorted_rows)}


def adapters():
    """Three slots of different ranks on a fused layer, whose middle part none of them adapts."""
    sizes, inputs = (24, 8, 8), torch.randn(6, 32)
    downs = [torch.randn(3, 1, 16, 32) for _ in sizes]
    ups = [torch.randn(3, 1, size, 16) for size in sizes]
    ups[1].zero_()
    downs[0][1, 0, 4:] = 0
    for slots in ([0, -1, 1, 2, 1, -1], [1] * 6, [-1] * 6):
        exact, output = torch.ones(6, 40), torch.ones(6, 40)
        for row, slot in enumerate(slots):
            parts = [b[slot, 0] @ a[slot, 0] @ inputs[row] for a, b in zip(downs, ups, strict=True)]
            exact[row] += 0.5 * torch.cat(parts) * (slot >= 0)
        punica = SimpleNamespace(groups=cpu_lora._group(torch.tensor(slots)))
        cpu_lora._add_lora_linear(punica, output, inputs, downs, ups, 0.5, sizes)
        yield error(output, exact)


current_platform.import_kernels()
torch.manual_seed(0)
report = {
    "nuclei": nuclei(),
    "adapters": list(adapters()),
}
print(json.dumps(report))
