"""Where FP8 cannot run, and the work that a block skips."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from aminoflow import InputError
from aminoflow.models.architecture import PRESETS
from aminoflow.models.folder import ModelFolder
from aminoflow.models.kernels import compiling
from aminoflow.models.packing import Query, pack

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["embed", "--model=tiny", "--device=cpu"], "needs an H100 or H200, and the device is cpu"),
        (["finetune", "--model=tiny", "--method=lora"], "--method lora cannot go with"),
        (["resnet"], "is for protein models"),
    ],
)
def test_fp8_is_refused_and_never_replaced(words, message, cli, proteins, tmp_path):
    done = cli(*words, proteins, "-o", tmp_path / "out.npz", "--precision=fp8", status=2)
    assert message in done.err and not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("change", "compiled", "message"),
    [({}, "0", "needs compiled kernels"), ({"feed_forward": 100}, "", "multiples of 16")],
)
def test_what_fp8_needs(change, compiled, message, monkeypatch):
    monkeypatch.setenv("AMINOFLOW_COMPILE", compiled)
    with pytest.raises(InputError, match=message):
        compiling.require_fp8(replace(PRESETS["tiny"].architecture, **change), CPU)


def test_a_few_rows_have_the_logits_and_gradients_of_the_whole_pass(tiny_model):
    esm = ModelFolder(tiny_model).load(CPU)
    tokens = np.random.default_rng(0).integers(4, 24, 90).astype(np.uint8)
    batch = pack([Query(tokens[:50], 3, 9), Query(tokens[50:], 39, 40)], esm.architecture, CPU)
    found = []
    for logits in (esm(batch), esm.logits(batch.each(esm.hidden(batch)))):
        found.append([logits, *torch.autograd.grad(logits.sin().sum(), [*esm.parameters()])])
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)
