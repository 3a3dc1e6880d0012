"""Where FP8 cannot run, and the work that a block skips."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from aminoflow import InputError
from aminoflow.models import esm
from aminoflow.models.architecture import PRESETS
from aminoflow.models.folder import ModelFolder
from aminoflow.models.kernels import compiling
from aminoflow.models.packing import Query, pack
from aminoflow.protein.runner import Runner
from aminoflow.training.devices import Placement

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["embed", "--model=tiny", "--device=cpu"], "needs an H100 or H200, and the device is cpu"),
        (["finetune", "--model=tiny", "--method=lora"], "--method lora cannot go with"),
        (["finetune", "--model=tiny", "--method=frozen"], "--method frozen cannot go with"),
        (["resnet"], "is for protein models"),
    ],
)
def test_fp8_is_refused_and_never_replaced(words, message, cli, proteins, tmp_path):
    done = cli(*words, proteins, "-o", tmp_path / "out.npz", "--precision=fp8", status=2)
    assert message in done.err and not any(tmp_path.iterdir())


def test_the_demo_refuses_fp8_before_it_trains(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "for larger models" in cli("demo", "--precision=fp8", status=2).err
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("method", ["frozen", "full"])
def test_a_head_in_fp8(method, tiny_with_head, monkeypatch, caplog):
    monkeypatch.setattr(esm, "require_fp8", lambda *_: None)
    folder, placement = (
        ModelFolder(tiny_with_head("regression")),
        Placement(CPU, torch.bfloat16, True),
    )
    folder.card["training"] = {"method": method}
    if method == "frozen":
        with pytest.raises(InputError, match="magnifies FP8's rounding"):
            Runner(folder, placement)
    else:
        assert Runner(folder, placement).esm.blocks[0].qkv.weight.dtype == torch.float8_e4m3fn
        assert "was validated without FP8" in caplog.text


@pytest.mark.parametrize(
    ("change", "compiled", "message"),
    [({}, "0", "needs compiled kernels"), ({"feed_forward": 100}, "", "multiples of 16")],
)
def test_what_fp8_needs(change, compiled, message, monkeypatch):
    monkeypatch.setenv("AMINOFLOW_COMPILE", compiled)
    with pytest.raises(InputError, match=message):
        compiling.require_fp8(replace(PRESETS["tiny"].architecture, **change), CPU)


def test_a_few_rows_have_the_logits_and_gradients_of_the_whole_pass(tiny_model):
    model = ModelFolder(tiny_model).load(CPU)
    tokens = np.random.default_rng(0).integers(4, 24, 90).astype(np.uint8)
    batch = pack([Query(tokens[:50], 3, 9), Query(tokens[50:], 39, 40)], model.architecture, CPU)
    found = []
    for logits in (model(batch), model.logits(batch.each(model.hidden(batch)))):
        found.append([logits, *torch.autograd.grad(logits.sin().sum(), [*model.parameters()])])
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)
