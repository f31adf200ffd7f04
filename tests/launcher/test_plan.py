"""`llm-server --plan` on the published shapes of real models, with no weights and no card."""

import json
import re
import subprocess

import pytest

from tests.support.runtime import command, run_script
from tests.support.weights import CROSS_ENCODER, MINILM, SMOLVLM, WHISPER, tiny_weights

LLAMA_8B = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16"}
LLAMA_8B |= {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
LLAMA_8B |= {"max_position_embeddings": 131072, "tie_word_embeddings": False}
LLAVA_7B = {"architectures": ["LlavaForConditionalGeneration"], "model_type": "llava"}
LLAVA_7B |= {"dtype": "float16", "text_config": {"model_type": "llama", "vocab_size": 32064}}
LLAVA_7B["text_config"] |= {"max_position_embeddings": 4096, "architectures": ["LlamaForCausalLM"]}
PARAMETERS = {"llama": 8_030_261_248, "llava": 7_063_427_072}  # as their publishers count


@pytest.fixture
def plan(tmp_path):
    for name, config in {"llama": LLAMA_8B, "llava": LLAVA_7B}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))

    def plan(*flags, status=0):
        line = [command("llm-server"), "--plan", *flags]
        done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        header, *rows = (re.split("  +", line) for line in done.stdout.splitlines()[:-1])
        numbers = {row[0]: [float(each.replace(",", "")) for each in row[2:]] for row in rows}
        return {
            n: dict(zip(header[2:], row, strict=True)) for n, row in numbers.items()
        }, done.stderr

    return plan


def test_a_chat_model_beside_three_small_ones(plan):
    small = (
        f"--model={name}={id}"
        for name, id in zip("abc", (MINILM, CROSS_ENCODER, WHISPER), strict=True)
    )
    rows, _ = plan("--gpu-memory=80", "--model=chat=llama", *small)
    chat = rows["chat"]
    assert chat["Weights"] == pytest.approx(2 * PARAMETERS["llama"] / 2**30, abs=0.01)
    assert chat["Context"] == 131072 and chat["Cache"] > 40
    assert chat["Full contexts"] == pytest.approx(chat["Cache"] / 16, abs=0.1)  # 128 KiB a token
    assert 73 < sum(each["Total"] for each in rows.values()) < 75


@pytest.mark.extended
def test_towers_and_fewer_bits_count_and_a_misfit_is_named(plan):
    models = ("--model=llava=llava", "--model=small=llama", "--engine-arg=small:weight_bits=8")
    rows, errors = plan("--gpu-memory=24", "--on-demand", *models, status=1)
    assert rows["llava"]["Weights"] == pytest.approx(2 * PARAMETERS["llava"] / 2**30, abs=0.02)
    assert rows["small"]["Weights"] == pytest.approx(8.6, abs=0.3)  # its two tables keep 16 bits
    assert "small does not fit" in errors and "llava" not in errors


def test_on_this_machine(plan):
    rows, _ = plan(f"--model=vision={SMOLVLM}", "--engine-arg=dtype=float32")
    assert rows["vision"]["Weights"] == pytest.approx(4 * 256.5e6 / 2**30, abs=0.01)


def test_a_mig_slice_is_sized_by_the_driver_and_vllm_is_told(tmp_path):
    found = json.loads(run_script("on_a_mig_slice.py", tiny_weights(), tmp_path)[-1])
    assert found["total"] == 20 << 30 and not found["is_forked"]
    assert found["alone"] == [0.92, None]
    share, cache = found["shared"]
    assert 0.4 < share < 0.46 and 0 < cache < share * found["total"]
