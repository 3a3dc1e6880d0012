"""Our Triton kernels against the portable operations, forward and backward.

Without a GPU they run in Triton's interpreter, in fp16, since that has no bf16.
"""

from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from aminoflow.models.architecture import Architecture
from aminoflow.models.esm import Block
from aminoflow.models.kernels import fp8, operations
from aminoflow.models.kernels.attention import TILE_TOKENS, Layout

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float16)


@pytest.fixture(scope="module")
def fused():
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    convert = interpreter._convert_float
    kinds = {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}

    # The interpreter's own rounding to FP8 loses the carry into the exponent.
    def with_carry(values, source, target, rounding):
        if target.name not in kinds:
            return convert(values, source, target, rounding)
        return torch.tensor(values).to(kinds[target.name]).view(torch.uint8).numpy()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter, "_convert_float", with_carry)
        yield operations.fused()


def assert_agree(run, fast, inputs, weights=(), tolerance=0.01):
    """`run(operations, *inputs)` gives tensors, which are compared along with all the gradients."""
    found = []
    for ops, kept in ((fast, None), (operations.PORTABLE, torch.float32)):
        leaves = [x.to(DEVICE, kept).clone().requires_grad_() for x in inputs]
        # Fresh memory is often zero, which would hide a read of something never written.
        (
            torch.full((2**22,), torch.nan, device=DEVICE),
            torch.full((2**16,), torch.nan, device=DEVICE),
        )
        outputs = run(ops, *(leaf.clone() for leaf in leaves))
        torch.manual_seed(1)
        seeds = [torch.randn(output.shape).to(output) for output in outputs]
        gradients = torch.autograd.grad(outputs, [*leaves, *weights], seeds)
        with torch.no_grad():
            found.append([*outputs, *gradients, *run(ops, *leaves)])
    for ours, exact in zip(*found, strict=True):
        assert (ours - exact).norm() / exact.norm() < tolerance
        assert (ours - exact).abs().max() < 2 * tolerance * exact.abs().max()


def layout_of(lengths, width, rotary=True):
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=DEVICE)
    angles = torch.randn(sum(lengths), width // 2, device=DEVICE)
    return Layout(offsets, lengths, 1024, *((angles.cos(), angles.sin()) if rotary else [None] * 2))


@pytest.mark.parametrize("kernel", ["fused", "flash"] if ON_GPU else ["fused"])
@pytest.mark.parametrize(
    ("width", "rotary"), [*((width, True) for width in operations.FUSED_HEAD_WIDTHS), (64, False)]
)
def test_attention(kernel, width, rotary, fused):
    torch.manual_seed(0)
    lengths = (1, 63, 64, 129, 2) + (65, 128, 1024, 700) * ON_GPU
    layout = layout_of(lengths, width, rotary)
    qkv = torch.randn(sum(lengths), 3, 2, width, dtype=DTYPE)
    fast = fused if kernel == "fused" else operations.FLASH
    assert_agree(lambda ops, qkv: [ops.attend(qkv, layout)], fast, [qkv])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("score", [-200, -55, 55, 200])
def test_attention_with_scores_whose_exponentials_are_out_of_range(score, fused):
    torch.manual_seed(0)
    layout = layout_of((70, 1, 5), 16, rotary=False)
    # The interpreter's fp16 lacks bf16's range.
    qkv = torch.randn(76, 3, 1, 16, dtype=DTYPE if ON_GPU else torch.float32)
    # Every score of every other query moves alike, which leaves its softmax as it was.
    qkv[:, 0, :, 0], qkv[:, 1, :, 0] = 0, 2
    qkv[::2, 0, :, 0] = 2 * score

    def run(ops, qkv):
        # The keys' gradient along that axis is far larger than any other, and would hide them.
        held = torch.where(torch.arange(16, device=DEVICE) == 0, qkv.detach(), qkv)
        return [ops.attend(held, layout)]

    assert_agree(run, fused, [qkv])


@given(st.lists(st.integers(0, 300), min_size=1, max_size=12))
def test_every_window_gets_enough_tiles(lengths):
    layout = layout_of(tuple(lengths), 2)
    tiles = layout.tile_windows.tolist()
    for window, (offset, length) in enumerate(zip(layout.window_offsets, lengths, strict=False)):
        assert tiles.index(window) == offset // TILE_TOKENS + window
        assert tiles.count(window) * TILE_TOKENS >= length


@pytest.mark.parametrize(
    ("tokens", "width", "size"), [(1, 64, 1), (7, 320, 5e4), (5000 if ON_GPU else 9, 1280, 1)]
)
def test_add_norm(tokens, width, size, fused, monkeypatch):
    from aminoflow.models.kernels.fused import add_norm

    monkeypatch.setattr(add_norm, "BACKWARD_PROGRAMS", 4)
    torch.manual_seed(0)
    norm = torch.nn.LayerNorm(width, device=DEVICE)
    for weight in norm.parameters():
        torch.nn.init.normal_(weight)

    def run(ops, stream, update):
        stream = ops.start(stream)
        for _ in range(2):
            stream, update = ops.add_norm(stream, update, norm, update.dtype)
        return ops.add(stream, update), update

    stream = size * (5 + 3 * torch.randn(tokens, width))
    assert_agree(
        run, fused, [stream, torch.randn(tokens, width, dtype=DTYPE)], [*norm.parameters()]
    )


# E5M2 rounds a gradient by 5% on average, and the first layer's has been through it twice.
@pytest.mark.parametrize(("in_fp8", "tolerance"), [(False, 0.01), (True, 0.1)])
@pytest.mark.parametrize("tokens", [1, 150])
@pytest.mark.parametrize("both", [True, False])
def test_linear_layers(both, tokens, in_fp8, tolerance, fused):
    torch.manual_seed(0)
    up, down = torch.nn.Linear(272, 208).to(DEVICE), torch.nn.Linear(208, 272).to(DEVICE)

    def run(ops, x):
        with torch.autocast(DEVICE, DTYPE, enabled=ops is not operations.PORTABLE):
            return [ops.feed_forward(up, down, x) if both else ops.linear(up, x)]

    weights = [*up.parameters(), *(down.parameters() if both else ())]
    # Large inputs reach GELU's tails, but would have it magnify FP8's rounding.
    x = (1 if in_fp8 else 4) * torch.randn(tokens, 272).to(DTYPE)
    assert_agree(run, operations.fused(in_fp8), [x], weights, tolerance)


@pytest.mark.parametrize("uses", ["once", "scaled", "twice"])
def test_the_bias_gradient_that_a_norm_works_out_on_the_way(uses, fused):
    torch.manual_seed(0)
    layer, norm = torch.nn.Linear(64, 64, device=DEVICE), torch.nn.LayerNorm(64, device=DEVICE)

    def run(ops, stream, x):
        update = ops.linear(layer, x)
        other = 3 * update * (uses == "twice") if uses != "once" else x
        update = 2 * update if uses == "scaled" else update
        return [other + ops.add_norm(stream, update, norm, x.dtype)[1]]

    assert_agree(run, fused, [torch.randn(9, 64), torch.randn(9, 64, dtype=DTYPE)], [layer.bias])


@pytest.fixture
def block_and_rounded(fused):
    from aminoflow.models.fp8_block import Fp8Block

    torch.manual_seed(0)
    block = Block(Architecture(layers=1, width=48, heads=2, feed_forward=208)).to(DEVICE)
    with torch.no_grad():
        for name, weight in block.named_parameters():
            weight.normal_(name.endswith("norm.weight"), 0.15)
        rounded = Fp8Block(block)
        for layer in (rounded.qkv, rounded.out, rounded.up, rounded.down):
            layer.bias = layer.bias.to(DTYPE)
        yield block, rounded


@pytest.mark.parametrize("rows", [None, [3, 140]])
def test_an_fp8_block(rows, block_and_rounded, fused):
    layout, stream = layout_of((1, 130, 19), 24), torch.randn(150, 48, device=DEVICE)
    rows = rows and torch.tensor(rows, device=DEVICE)
    exact, ours = (
        ops.add(*block(stream.clone(), torch.zeros_like(stream), layout, ops, rows))
        for block, ops in zip(block_and_rounded, (operations.PORTABLE, fused), strict=True)
    )
    assert (ours - exact).norm() / exact.norm() < 0.08


def test_the_inputs_that_come_nearest_to_overflowing_an_fp8_block(block_and_rounded, fused):
    block, rounded = block_and_rounded
    for norm, layer, widen in (
        ("attention_norm", "qkv", lambda x: rounded.qkv(x).chunk(3, 1)[2] * rounded.attention_gain),
        ("mlp_norm", "up", rounded.widen),
    ):
        # Each points along one output's weights, or along one axis.
        along = getattr(block, layer).weight * getattr(block, norm).weight
        stream = 100 * torch.cat([along, -along, torch.eye(48, device=DEVICE)])
        _, x = fused.add_norm(stream, torch.zeros_like(stream), getattr(rounded, norm), fp8.VALUES)
        for largest in (x.float().abs().max(), widen(x).float().abs().max()):
            assert 300 < largest < torch.finfo(fp8.VALUES).max
