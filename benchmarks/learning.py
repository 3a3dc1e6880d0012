"""What Muon and FP8 do to learning, from the real `pretrain`.

    python benchmarks/learning.py DB.fasta.gz muon
    python benchmarks/learning.py DB.fasta.gz fp8 --steps 500 --batch-tokens 32768 --warm-start

`muon` tries each optimiser at several learning rates, and finds when Muon first matches AdamW's
best validation loss. Muon's runs are shorter, so that its schedule has decayed by then too. `fp8`
trains twice on the same batches. Times are of the steps alone, after the first three.
"""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np

import aminoflow
from aminoflow.training.history import read_history

WARM_UP = 3
MEAN_OVER_STEPS = 10


def trained(work, arguments, **settings):
    out = Path(tempfile.mkdtemp(dir=work))
    shared = ("model", "steps", "batch_tokens", "warm_start", "seed")
    settings = {name: getattr(arguments, name) for name in shared} | settings
    aminoflow.pretrain(work / "prepared", out, validate_every=100, **settings)
    history = read_history(out)
    seconds = 0.0
    for record in history:
        seconds += record["tokens"] / record["tokens_per_second"] * (record["step"] > WARM_UP)
        record["seconds"] = seconds
    return history


def muon(work, arguments):
    def validations(optimizer, rate, steps):
        history = trained(work, arguments, optimizer=optimizer, learning_rate=rate, steps=steps)
        points = [(r["validation_loss"], r["seconds"]) for r in history if "validation_loss" in r]
        loss, seconds = min(points)
        print(
            f"{optimizer}, {steps} steps at {rate:g}: {loss:.4f} after {seconds:.1f} s", flush=True
        )
        return points

    short = round(arguments.muon_share * arguments.steps)
    adamw = [p for rate in arguments.adamw for p in validations("adamw", rate, arguments.steps)]
    ours = [p for rate in arguments.muon for p in validations("muon", rate, short)]
    best, seconds = min(adamw)
    if reached := [after for loss, after in ours if loss <= best]:
        print(f"Muon reaches AdamW's best in {min(reached) / seconds:.0%} of the time")
    else:
        print("Muon does not reach AdamW's best")


def fp8(work, arguments):
    histories = [trained(work, arguments, precision=precision) for precision in ("bf16", "fp8")]
    exact, rounded = (np.array([record["loss"] for record in history]) for history in histories)
    gaps = rounded / exact - 1
    means = np.convolve(gaps, np.ones(MEAN_OVER_STEPS) / MEAN_OVER_STEPS, "valid")
    last = " and ".join(f"{history[-1]['validation_loss']:.4f}" for history in histories)
    print(
        f"{arguments.model}: FP8's loss is at most {abs(gaps).max():.2%} from bf16's in one "
        f"step, {abs(means).max():.2%} over {MEAN_OVER_STEPS}. Validation, bf16 and FP8: {last}"
    )


def main():
    questions = {question.__name__: question for question in (muon, fp8)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("fasta")
    parser.add_argument("question", choices=questions)
    parser.add_argument("--model", default="esm2-8m")
    parser.add_argument("--warm-start", action="store_true")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--batch-tokens", type=int, default=65536)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--adamw", type=float, nargs="+", default=[5e-4, 1e-3, 2e-3])
    parser.add_argument("--muon", type=float, nargs="+", default=[3e-3, 6e-3])
    parser.add_argument("--muon-share", type=float, default=0.6, help="of AdamW's steps")
    arguments = parser.parse_args()
    os.environ.setdefault("AMINOFLOW_COMPILE", "1")
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        splits = {"deduplicate": True, "validation": 1000, "test": 0}
        aminoflow.prepare(arguments.fasta, work / "prepared", **splits)
        questions[arguments.question](work, arguments)


if __name__ == "__main__":
    main()
