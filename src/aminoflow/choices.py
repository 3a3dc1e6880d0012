"""The words that arguments accept. Kept free of heavy imports so that `--help` starts quickly."""

from typing import Literal, get_args

from aminoflow.errors import InputError

Device = Literal["auto", "cpu", "cuda", "mps", "hpu"]
Precision = Literal["auto", "fp32", "bf16", "fp8"]
Optimizer = Literal["adamw", "muon"]
Parallel = Literal["auto", "ddp", "fsdp"]
Long = Literal["window", "truncate", "error"]
Pooling = Literal["mean", "first", "residue"]
Marginals = Literal["masked", "wildtype"]
Method = Literal["full", "lora", "frozen"]
SplitBy = Literal["sequence", "position"]
SplitName = Literal["train", "validation", "test"]
GangKind = Literal["job", "pytorchjob", "trainjob", "mpijob"]
Task = Literal["regression", "classification", "residue-regression", "residue-classification"]


def require_choice(name: str, value: str, choices: object) -> None:
    """Check what a Python caller passed; the command line has checked its flags already."""
    if value not in get_args(choices):
        raise InputError(f"{name} is {value!r}", fix=f"Use one of {', '.join(get_args(choices))}.")
