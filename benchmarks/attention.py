"""Our Triton attention beside torch's flash attention, and a sweep of its tile sizes.

    python benchmarks/attention.py DB.fasta.gz --sweep

One batch of 32,768 tokens with the file's lengths and 20 heads. Rotary is included.
"""

import argparse
from functools import partial
from itertools import accumulate, product

import torch
import torch._functorch.config
from triton.testing import do_bench

from aminoflow.models.kernels import attention
from aminoflow.models.kernels.fused import attention as fused_attention
from aminoflow.models.kernels.fused.attention import Tiling
from aminoflow.sequences.reader import open_source

HEADS, TOKENS = 20, 32768
STEPS = {"FORWARD": (32, 64, 128), "QUERY_GRADIENT": (32, 64), "KEY_VALUE_GRADIENT": (32, 64)}


def problem(lengths, width):
    qkv = torch.randn(sum(lengths), 3, HEADS, width, device="cuda").bfloat16().requires_grad_()
    angles = torch.randn(sum(lengths), width // 2, device="cuda")
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cuda")
    return qkv, attention.Layout(offsets, tuple(lengths), 1024, angles.cos(), angles.sin())


def passes(attend, qkv, layout):
    # Our kernel scales the queries in place, which would leave later timings with near-zeros.
    out = attend(qkv.clone(), layout)
    gradient = torch.randn_like(out)
    backward = partial(torch.autograd.grad, out, qkv, gradient, retain_graph=True)
    return partial(attend, qkv.detach().clone(), layout), backward


def with_tiling(inputs, choice):
    name, tiling = choice
    usual = getattr(fused_attention, name)
    setattr(fused_attention, name, tiling)
    try:
        return milliseconds(passes(fused_attention.attend, *inputs)[name != "FORWARD"])
    finally:
        setattr(fused_attention, name, usual)


def milliseconds(run):
    return do_bench(run, warmup=10, rep=40, return_mode="median")


def main():
    # The backward pass is timed many times over one graph.
    torch._functorch.config.donated_buffer = False
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("fasta")
    parser.add_argument("--sweep", action="store_true")
    parser.add_argument("--head-width", type=int, default=64)
    arguments = parser.parse_args()
    with open_source(arguments.fasta) as source:
        lengths = [min(len(record.sequence) + 2, 1024) for record in source]
    lengths = lengths[: sum(total <= TOKENS for total in accumulate(lengths))]
    choices = [
        (name, Tiling(*tiling))
        for name, steps in STEPS.items()
        for tiling in product(steps, (2, 3), (None, 128))
        if arguments.sweep
    ]
    qkv, layout = problem(lengths, arguments.head_width)
    for name in STEPS:
        times = [(with_tiling((qkv, layout), c), c[1]) for c in choices if c[0] == name]
        for time, tiling in sorted(times, key=lambda pair: pair[0])[:6]:
            print(f"{name} {tuple(tiling)} {time:.3f} ms", flush=True)
    for kernel, attend in (
        ("flash", torch.compile(attention.flash)),
        ("triton", fused_attention.attend),
    ):
        forward, backward = map(milliseconds, passes(attend, qkv, layout))
        print(f"{kernel}: forward {forward:.3f} ms, backward {backward:.3f} ms", flush=True)


if __name__ == "__main__":
    main()
