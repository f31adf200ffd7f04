"""Holds each kernel to PyTorch at random odd sizes, and prints what failed.

Every array ends at a page that cannot be touched, so a kernel that passes its bounds is killed.
"""

import ctypes
import itertools
import json
import mmap
import random
import sys
import traceback

import numpy as np
import torch
from torch.nn import functional

if sys.argv[1:] == ["emulated-amx"]:
    import emulated_amx  # noqa: F401

from triton_vllm_server.engine.cpu.kernels import amx, formats, processor, program
from triton_vllm_server.engine.cpu.kernels import elementwise as kinds
from triton_vllm_server.engine.cpu.kernels.attention import attention
from triton_vllm_server.engine.cpu.kernels.cache import Heads, cache_of, remember
from triton_vllm_server.engine.cpu.kernels.expansion import expansion
from triton_vllm_server.engine.cpu.kernels.given import given
from triton_vllm_server.engine.cpu.kernels.lookup import lookup
from triton_vllm_server.engine.cpu.kernels.matrices import Matrix
from triton_vllm_server.engine.cpu.kernels.memory import address_of, round_up
from triton_vllm_server.engine.cpu.kernels.norm import norm
from triton_vllm_server.engine.cpu.kernels.operand import convert, operand_stride
from triton_vllm_server.engine.cpu.kernels.product import FACTORS, product, reduce_rank
from triton_vllm_server.engine.cpu.kernels.program import SEQUENCE, Program, Rows, bare_rows
from triton_vllm_server.engine.cpu.kernels.rotary import rotary
from triton_vllm_server.engine.cpu.kernels.sampler import sample
from triton_vllm_server.engine.cpu.kernels.team import Team

TEAM, KEPT = Team(3), []
FORMATS = [formats.BFLOAT16] if sys.argv[1:] == ["emulated-amx"] else list(formats.FORMATS)
STORED = {formats.FLOAT32: torch.float32, formats.FLOAT16: torch.float16}
QUANTIZED = {formats.INT8: 0.02, formats.INT4: 0.11, formats.AFFINE_INT4: 0.11}
FLOAT_FORMATS = [each for each in FORMATS if each not in QUANTIZED]


def guarded(shape, dtype=np.float32, fill=0):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    end = round_up(size, mmap.PAGESIZE)
    pages = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), np.uint8)
    guard = ctypes.c_void_p(address_of(pages) + end)
    assert ctypes.CDLL(None).mprotect(guard, mmap.PAGESIZE, 0) == 0
    KEPT.append(array := pages[end - size : end].view(dtype).reshape(shape))
    array[...] = fill
    return array


def copy_of(tensor):
    return guarded(tensor.shape, fill=tensor.numpy())


def rows(array):
    return Rows(address_of(array), array.strides[0], array.shape[1])


def run(operations, count_or_spans, **options):
    spans = bare_rows(count_or_spans) if isinstance(count_or_spans, int) else count_or_spans
    Program(TEAM, operations, **options).run(np.array(spans))


def close(found, exact, tolerance=2e-6):
    error = (torch.as_tensor(found).double() - exact).norm() / exact.norm()
    assert error <= tolerance, f"the error is {error:.2g}"


def stored(tensor, format):
    return tensor if format in QUANTIZED else tensor.to(STORED.get(format, torch.bfloat16)).float()


def packed(weight, format):
    return Matrix(
        TEAM, lambda r: copy_of(weight[r]), weight.shape, format, lambda n: guarded(n, np.uint8)
    )


def operand_for(count, width, format):
    stride = operand_stride(width, format)
    beyond = amx.ROWS * processor.HAS_AMX
    return Rows(address_of(guarded((count + beyond, stride), np.uint8, 255)), stride, width)


def tolerance_of(format):
    return QUANTIZED.get(format, 6e-3 if format == formats.BFLOAT16 else 2e-6)


def multiplied(x, matrix, bias, spans=None, low_format=None):
    operand = operand_for(len(x), x.shape[1], matrix.operand)
    out = guarded((len(x), round_up(matrix.outputs, processor.PANEL)), fill=np.nan)
    operations, adapted = [convert(rows(copy_of(x)), operand, matrix.operand)], ()
    if spans:
        adapted = (0, operand_for(len(x), 64, low_format))
        operations.append(reduce_rank(operand, *adapted, low_format))
    run([*operations, product(operand, matrix, bias, rows(out), *adapted)], spans or len(x))
    return out[:, : matrix.outputs]


def products(draw):
    for format in FORMATS:
        count, inputs, outputs = draw(1, 40, 250), draw(20, 130), draw(8, 100)
        weight, x = stored(torch.randn(outputs, inputs), format), torch.randn(count, inputs)
        bias, matrix = torch.randn(outputs), packed(weight, format)
        found = multiplied(x, matrix, bias.numpy())
        close(found, x.double() @ weight.double().T + bias, tolerance_of(format))
        assert (multiplied(x[-1:], matrix, bias.numpy()) == found[-1:]).all(), "it needs its batch"


def extremes(draw):
    """The largest weights times inputs of one sign, whose sums are the first to overflow."""
    for format in QUANTIZED:
        inputs = formats.GROUP * draw(1, 4)
        weight = torch.ones(8, inputs).index_fill(1, torch.arange(0, inputs, 32), -1.01)
        x = torch.rand(40, inputs) ** torch.arange(40).div(10)[:, None] * (1 - 2 * draw(0, 1))
        close(multiplied(x, packed(weight, format), None), x.double() @ weight.double().T, 0.15)
        # A lone outlier leaves the others all their eight bits.
        x = torch.randint(-60, 61, (3, inputs)).float()
        x[:, ::32], x[:, 1::32] = 127, 0
        matrix = packed(torch.eye(inputs), format)
        unit = torch.as_tensor(multiplied(torch.eye(inputs), matrix, None))
        close(multiplied(x, matrix, None), x.double() @ unit.double(), 1e-4)


def adapters(draw):
    for format in FORMATS:
        inputs, outputs = draw(20, 70), draw(8, 70)
        floats = format if format in FLOAT_FORMATS else formats.FLOAT32
        weight, spans, exact = stored(torch.randn(outputs, inputs), format), [], []
        xs = [torch.randn(draw(1, 15), inputs) for _ in range(5)]
        for x, rank in zip(xs, [draw(1, 40), 0, draw(1, 9), 8, 0], strict=True):
            down = stored(torch.randn(rank, inputs), floats)
            up = stored(torch.randn(outputs, rank), floats)
            exact.append(x.double() @ (weight.double() + up.double() @ down.double()).T)
            adapter = 0
            if rank:
                first = packed(down, formats.INT8 if format in QUANTIZED else format)
                KEPT.append(factors := FACTORS(down=first, up=packed(up, floats), rank=rank))
                adapter = guarded(1, np.int64, factors.address)
            KEPT.append(sequence := SEQUENCE(adapter=adapter))
            spans.append((sequence.address, 0, len(x)))
        low_format = formats.FORMATS[floats].operand
        found = multiplied(torch.cat(xs), packed(weight, format), None, spans, low_format)
        close(found, torch.cat(exact), tolerance_of(format))


def expansions(draw):
    """They give the very bytes that the three operations give one after another."""
    for format, gates in itertools.product(FORMATS, [False, True]):
        count, inputs, width = draw(1, 40, 250), draw(20, 70), formats.GROUP * draw(1, 4)
        outputs, kind = width * (1 + gates), draw(kinds.SILU, kinds.RELU)
        matrix, bias = packed(torch.randn(outputs, inputs), format), torch.randn(outputs).numpy()
        x, wide = rows(copy_of(torch.randn(count, inputs))), rows(guarded((count, outputs)))
        operand, narrow = operand_for(count, inputs, matrix.operand), rows(guarded((count, width)))
        first, outs = product(operand, matrix, bias, wide), []
        gate = wide.columns(width, width) if gates else None
        activation = kinds.elementwise(wide.columns(0, width), narrow, kind, times=gate)
        for is_fused in (False, True):
            outs.append(guarded((count, operand_stride(width, matrix.operand)), np.uint8))
            out = Rows(address_of(outs[-1]), outs[-1].strides[0], width)
            apart = [first, activation, convert(narrow, out, matrix.operand)]
            fused = [expansion(first, kind, out, matrix.operand, gates=gates)]
            run([convert(x, operand, matrix.operand), *(fused if is_fused else apart)], count)
        assert outs[0].any() and (outs[0] == outs[1]).all()


def lookups(draw):
    entries, size, count = draw(5, 90), draw(1, 80), draw(1, 30)
    weight, tokens = torch.randn(entries, size).bfloat16(), torch.randint(entries - 2, [count])
    tables = [packed(weight.float(), each) for each in (*FLOAT_FORMATS, formats.INT8)]
    tables += [copy_of(weight.float()), guarded(weight.shape, np.float16, weight.half().numpy())]
    tables += [guarded(weight.shape, np.uint16, weight.view(torch.uint16).numpy())]
    sequence = SEQUENCE(tokens=guarded(count, np.int32, tokens.numpy()))
    for table in tables:
        out = guarded((count, size))
        run([lookup(table, program.TOKEN, 2, rows(out))], [(sequence.address, 0, count)])
        is_quantized = getattr(table, "format", None) == formats.INT8
        close(out, weight[tokens + 2].double(), 0.01 if is_quantized else 1e-6)


def grids(draw):
    """What was quantized before keeps its values exactly, however few of its levels it uses."""
    outputs, groups = draw(8, 70), draw(1, 4)
    shape, reach = (outputs, groups, 1), draw(1, 15, 15)
    scales = (torch.randn(shape) * 10.0 ** -draw(0, 6)).half().float()
    nibbles = torch.randint(0, reach + 1, (outputs, groups, 32))
    octets = torch.randint(-127, 128, nibbles.shape).index_fill(2, torch.tensor(draw(0, 31)), 127)
    shifted = nibbles - torch.randint(0, 16, shape)
    cases = [(formats.INT4, nibbles - 8), (formats.AFFINE_INT4, shifted)]
    cases += [(formats.INT8, each) for each in (octets, nibbles - 8, shifted)]
    sequence = SEQUENCE(tokens=guarded(outputs, np.int32, np.arange(outputs)))
    for format, levels in cases:
        weight, out = (levels * scales).flatten(1), guarded((outputs, 32 * groups))
        matrix = Matrix(
            TEAM, lambda r, w=weight: copy_of(w[r]), weight.shape, format, is_gridded=True
        )
        run([lookup(matrix, program.TOKEN, 0, rows(out))], [(sequence.address, 0, outputs)])
        assert (out == weight.numpy()).all(), f"format {format} has changed its weights"
        close(multiplied(torch.eye(32 * groups), matrix, None), weight.double().T, 1e-6)


def given_rows(draw):
    count, size = draw(2, 30), draw(1, 70)
    x, others = torch.randn(count, size), copy_of(torch.randn(count, size))
    addresses = [address_of(others[row]) * (row % 2) for row in range(count)]
    sequence, out = SEQUENCE(given=guarded(count, np.int64, addresses)), guarded(x.shape)
    run([given(rows(out), rows(copy_of(x)))], [(sequence.address, 0, count)])
    assert (out[::2] == x[::2].numpy()).all() and (out[1::2] == others[1::2]).all()


def norms(draw):
    count, parts, size = draw(1, 30), draw(1, 4), draw(2, 90)
    x, weight, bias = torch.randn(count, parts * size) + 3, torch.randn(size), torch.randn(size)
    by_part, out = x.double().view(count, parts, size), guarded(x.shape)
    run([norm(rows(copy_of(x)), copy_of(weight), None, 0.1, rows(out), centres=False)], count)
    close(out, functional.rms_norm(by_part, [size], weight.double(), 0.1).flatten(1))
    centred = norm(rows(copy_of(x)), copy_of(weight), copy_of(bias), 0.1, rows(out), centres=True)
    run([centred], count)
    exact = functional.layer_norm(by_part, [size], weight.double(), bias.double(), 0.1)
    close(out, exact.flatten(1))


def activations(draw):
    functions = {
        kinds.SAME: lambda x: x,
        kinds.SILU: functional.silu,
        kinds.GELU: functional.gelu,
        kinds.GELU_TANH: lambda x: functional.gelu(x, approximate="tanh"),
        kinds.RELU: functional.relu,
        kinds.SOFT_CAP: lambda x: torch.tanh(x / 7),
    }
    count, size = draw(2, 30), draw(9, 90)
    x = torch.randn(count, size) * 10 ** torch.linspace(-3, 2.5, count)[:, None]
    y, out = torch.randn(count, size), guarded(x.shape)
    for kind, function in functions.items():
        exact, operands = function(x.double()) * 7, (rows(copy_of(x)), rows(out), kind)
        run([kinds.elementwise(*operands, scale=7, times=rows(copy_of(y)))], count)
        for row in range(count):
            close(out[row], exact[row] * y[row])
        run([kinds.elementwise(*operands, scale=7, plus=rows(copy_of(y)))], count)
        close(out, exact + y)


def rotations(draw):
    count, heads, pairs, start = draw(1, 20), draw(1, 4), draw(1, 40), draw(0, 9)
    size, turns = 2 * pairs + draw(0, 20), torch.randn(start + count, pairs)
    x, angles = torch.randn(count, heads, size), torch.cat([turns.cos(), turns.sin()], 1)
    out, sequence = guarded((count, heads * size)), SEQUENCE()
    places = {
        True: (slice(pairs), slice(pairs, 2 * pairs)),
        False: (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)),
    }
    for halves, (real, imaginary) in places.items():
        turned = torch.complex(x[..., real], x[..., imaginary]) * (1j * turns[start:, None]).exp()
        exact = x.double()
        exact[..., real], exact[..., imaginary] = turned.real, turned.imag
        operation = rotary(
            rows(copy_of(x.flatten(1))), size, copy_of(angles), rows(out), halves=halves
        )
        run([operation], [(sequence.address, start, count)])
        close(out, exact.flatten(1))


def attended(q, k, v, format, block, cuts, **options):
    """The sequence is taken in the pieces that end at `cuts`, in a cache that has been used."""
    heads, count = Heads(*k.shape[1:], format), -(-len(k) // block)
    blocks = guarded((2 * count, heads.block_bytes(block)), np.uint8, 0x4B)
    cache, is_causal = cache_of(heads, blocks, block), options["is_causal"]
    numbers = guarded(count, np.int32, random.sample(range(2 * count), count))
    sequence, outs = SEQUENCE(blocks=numbers), []
    for start, end in zip([0, *cuts], cuts, strict=False):
        queries, keys, values = (rows(copy_of(each[start:end].flatten(1))) for each in (q, k, v))
        outs.append(guarded((end - start, queries.width)))
        attend = attention(queries, heads, cache, rows(outs[-1]), **options)
        spans, longest = [(sequence.address, start, end - start)], 0 if is_causal else end
        run([remember(keys, values, cache), attend], spans, longest=longest)
    return np.concatenate(outs)


def attentions(draw):
    for format in FLOAT_FORMATS:
        length, heads, sharing, size = draw(2, 150), draw(1, 3), draw(1, 7), draw(4, 80)
        q = stored(torch.randn(length, heads * sharing, size), format)
        k, v = stored(torch.randn(2, length, heads, size), format)
        options = {"scale": size**-0.5, "cap": random.choice([0, 2]), "is_causal": draw(0, 2) > 0}
        options["window"] = random.choice([0, draw(1, 70)])
        keys, values = (each.double().repeat_interleave(sharing, 1) for each in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q.double(), keys) * options["scale"]
        scores = torch.tanh(scores / 2) * 2 if options["cap"] else scores
        behind = torch.arange(length)[:, None] - torch.arange(length)
        is_hidden = (behind.abs() >= (options["window"] or length)) | (behind < 0) & options[
            "is_causal"
        ]
        weights = scores.masked_fill(is_hidden, -torch.inf).softmax(-1)
        block = 32 * draw(1, 4) if options["is_causal"] else 32
        found = attended(q, k, v, format, block, [length], **options)
        close(found, torch.einsum("hqk,khd->qhd", weights, values).flatten(1), tolerance_of(format))
        if options["is_causal"]:
            cuts = sorted({draw(1, length), draw(1, length), length - 1, length})
            assert (attended(q, k, v, format, block, cuts, **options) == found).all(), cuts


def sampled(logits, count, history=(0,), **fields):
    """`count` draws, each by a seed of its own."""
    usual = {"temperature": 1, "top_p": 1, "repetition_penalty": 1, "prompt_length": 1}
    tokens = guarded((count, len(history) + 1), np.int32, [*history, -1])
    sequences = [SEQUENCE(tokens=t, seed=seed, **usual | fields) for seed, t in enumerate(tokens)]
    out, spans = guarded(count, np.int32), [(s.address, len(history) - 1, 1) for s in sequences]
    run([sample(rows(copy_of(logits.expand(count, -1))), out)], spans, most_rows=count)
    assert (tokens[:, -1] == out).all()
    return torch.from_numpy(out).long()


def distributions(draw):
    size, count = draw(3, 40, 700), 3000
    logits = torch.randn(size) * draw(1, 4)
    logits[torch.rand(size) < 0.2] = -torch.inf
    logits[-1] = 1
    fields = {"temperature": random.uniform(0.3, 2), "top_k": random.choice([0, draw(1, 20)])}
    fields |= {"top_p": random.choice([1, random.random()]), "min_p": random.choice([0, 0, 0.1])}
    chances, order = (logits.double() / fields["temperature"]).softmax(0).sort(descending=True)
    chances[chances < chances[0] * fields["min_p"]] = 0
    chances[fields["top_k"] or size :] = 0
    chances[chances.cumsum(0) - chances >= fields["top_p"] * chances.sum()] = 0
    expected = count * chances / chances.sum()
    found = sampled(logits, count, **fields).bincount(minlength=size)[order]
    assert not found[expected == 0].any(), fields
    assert ((found - expected).abs() <= 5 * expected.sqrt() + 3).all(), fields
    assert (found.cumsum(0) - expected.cumsum(0)).abs().max() < 2.2 * count**0.5, fields


def penalties(draw):
    size, prompt = draw(3, 30, 600), draw(1, 20)
    logits, history = torch.randn(size), torch.randint(size, [prompt + draw(0, 60)])
    logits[history] += 1
    fields = {"repetition_penalty": random.choice([0.5, 1, 1.7]), "prompt_length": prompt}
    fields |= {name: random.uniform(-1, 1) for name in ("frequency_penalty", "presence_penalty")}
    exact, factor = logits.clone(), fields["repetition_penalty"]
    exact[history] = torch.where(logits > 0, logits / factor, logits * factor)[history]
    counts = history[prompt:].bincount(minlength=size)
    exact -= fields["frequency_penalty"] * counts + fields["presence_penalty"] * (counts > 0)
    assert sampled(logits, 1, history.tolist(), temperature=0, **fields) == exact.argmax()


def broken_logits(draw):
    for value in (torch.nan, torch.inf, -torch.inf):
        logits = torch.randn(size := draw(2, 600))
        logits[draw(0, 1) :] = value
        for fields in ({"temperature": 0}, {"top_p": 0.5, "top_k": 3}):
            assert 0 <= sampled(logits, 1, **fields) < size


def draw(low, *highs):
    return random.randint(low, random.choice(highs))


checks = [products, adapters, expansions, attentions]
if len(FORMATS) > 1:
    checks += [extremes, lookups, grids, given_rows, norms, activations, rotations]
    checks += [distributions, penalties, broken_logits]
failures = {}
for check in checks:
    for seed in range(12):
        random.seed(seed), torch.manual_seed(seed), KEPT.clear()
        try:
            check(draw)
        except AssertionError:
            failures[check.__name__] = f"with seed {seed}: {traceback.format_exc(-2)}"
found = {"lanes": processor.LANES, "vnni": processor.HAS_VNNI, "amx": processor.HAS_AMX}
print(json.dumps(found | {"failures": failures}))
