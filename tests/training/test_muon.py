import pytest
import torch
from safetensors.torch import load_file

import aminoflow
from aminoflow import InputError
from aminoflow.training import muon
from aminoflow.training.muon import Muon

RECIPE = {"model": "tiny", "optimizer": "muon", "batch_tokens": 1024, "validate_every": 0}


@pytest.mark.parametrize("most_stacked", [1, muon.MOST_STACKED])
def test_it_steps_as_torchs_muon_and_adamw_do(most_stacked, monkeypatch):
    monkeypatch.setattr(muon, "MOST_STACKED", most_stacked)
    torch.manual_seed(0)
    first = [torch.randn(shape) for shape in [(48, 16), (64, 16), (64, 16), (16, 64), (16,)]]
    ours = [weight.clone().requires_grad_() for weight in first]
    theirs = [weight.clone().requires_grad_() for weight in (*first[0].chunk(3), *first[1:])]
    groups = [{"params": ours[:1], "muon_parts": 3}, {"params": ours[1:4], "muon_parts": 1}]
    settings = {"lr": 0.1, "weight_decay": 0.1}
    optimizers = [
        Muon([*groups, {"params": ours[4:]}], **settings),
        torch.optim.Muon(theirs[:-1], adjust_lr_fn="match_rms_adamw", **settings),
        torch.optim.AdamW(theirs[-1:], **settings),
    ]
    for _ in range(3):
        gradients = [torch.randn_like(weight) for weight in first]
        for weight, gradient in zip(
            ours + theirs, [*gradients, *gradients[0].chunk(3), *gradients[1:]], strict=True
        ):
            weight.grad = gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    for start, mine, other in zip(first, ours, [torch.cat(theirs[:3]), *theirs[3:]], strict=True):
        # torch's works in bf16 on a CPU too.
        assert (mine - other).norm() < 0.03 * (other - start).norm()


def test_a_zero_gradient_leaves_only_the_decay():
    weight = torch.ones(4, 4, requires_grad=True)
    weight.grad = torch.zeros(4, 4)
    Muon([{"params": [weight], "muon_parts": 1}], lr=0.5, weight_decay=0.5).step()
    assert (weight == 0.75).all()


def test_a_resumed_run_ends_with_the_same_bits(prepared, tmp_path):
    aminoflow.pretrain(prepared, tmp_path, steps=4, checkpoint_every=2, **RECIPE)
    unbroken = load_file(tmp_path / "model.safetensors")
    earlier, last = sorted((tmp_path / "checkpoints").glob("step-*"))
    stored = load_file(next(earlier.glob("*.safetensors")))
    assert {"optimizer/blocks.0.qkv.weight/momentum", "optimizer/token_table/exp_avg"} < {*stored}
    last.rename(tmp_path / "set-aside")
    aminoflow.pretrain(prepared, tmp_path, steps=4, checkpoint_every=2, **RECIPE)
    resumed = load_file(tmp_path / "model.safetensors")
    assert all(torch.equal(resumed[name], weight) for name, weight in unbroken.items())
    with pytest.raises(InputError, match="--optimizer was muon and is now the default"):
        aminoflow.pretrain(prepared, tmp_path, steps=5, **RECIPE | {"optimizer": "adamw"})


def test_sharding_is_refused(prepared, tmp_path):
    with pytest.raises(InputError, match="needs whole matrices"):
        aminoflow.pretrain(prepared, tmp_path, parallel="fsdp", **RECIPE)
