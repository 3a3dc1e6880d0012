"""Real tokens a second of `pretrain` and `embed`, beside a tuned transformers script.

    python benchmarks/throughput.py DB.fasta.gz --models esm2-8m esm2-650m --results results.jsonl

Weights are random, which does not change the speed. Each side runs in a process of its own, on the
same sequences, cut to the model's context, and with the same budget of tokens a batch. Compiling
and warm-up are not timed.
"""

import argparse
import dataclasses
import json
import multiprocessing
import os
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch
from transformers import EsmForMaskedLM

import aminoflow
from aminoflow import progress
from aminoflow.models.architecture import PRESETS
from aminoflow.models.esm import random_weights
from aminoflow.models.folder import ModelFolder, save_model
from aminoflow.sequences.alphabets import ESM2
from aminoflow.sequences.reader import open_source
from aminoflow.training.devices import place
from aminoflow.training.history import read_history

WARM_UP = 20
# Neither side has room to train 3B on more.
MOST_TRAINING_TOKENS = {"esm2-3b": 16384}
# A few seconds' worth. Embedding takes three times as many.
TIMED_BATCHES = {"esm2-8m": 70, "esm2-35m": 70, "esm2-150m": 40, "esm2-3b": 8}
USUAL_TIMED_BATCHES = 24


class Enough(Exception):
    pass


@contextmanager
def watching(title, most=None):
    """When each piece of the product's work ends, by its own progress reports."""
    ticks = []

    @contextmanager
    def display(work):
        def advance(amount, note=""):
            if work.title == title:
                ticks.append((time.perf_counter(), amount))
                if len(ticks) == most:
                    raise Enough

        yield advance

    with progress.shown_with(display), suppress(Enough):
        yield ticks


def our_pretrain(precision, work, batches, batch_tokens):
    out = Path(tempfile.mkdtemp(dir=work))
    with watching("Pretraining", WARM_UP + batches + 1) as ticks:
        recipe = {"steps": 10_000, "batch_tokens": batch_tokens, "precision": precision}
        aminoflow.pretrain(work / "prepared", out, model=work / "model", warm_start=True, **recipe)
    tokens = sum(record["tokens"] for record in read_history(out)[WARM_UP:])
    return tokens, ticks[-2][0] - ticks[WARM_UP - 1][0]


def our_embed(precision, work, batches, batch_tokens):
    out = Path(tempfile.mkdtemp(dir=work)) / "out.parquet"
    with watching("Embedding", WARM_UP + batches) as ticks:
        settings = {"batch_tokens": batch_tokens, "precision": precision}
        aminoflow.embed(work / "proteins.fasta", out, model=work / "model", **settings)
    done = np.cumsum([amount for _, amount in ticks])
    tokens = sum(map(len, read_tokens(work)[done[WARM_UP - 1] : done[-1]]))
    return tokens, ticks[-1][0] - ticks[WARM_UP - 1][0]


def read_tokens(work):
    with open_source(work / "proteins.fasta") as source:
        return [ESM2.encode(record.sequence) for record in source]


def sorted_batches(work, count, batch_tokens):
    """Evenly spaced through the sorted batches, so their lengths stand for the whole file's."""
    batches = [[]]
    for tokens in sorted(read_tokens(work), key=len):
        if (len(batches[-1]) + 1) * len(tokens) > batch_tokens:
            batches.append([])
        batches[-1].append(torch.from_numpy(tokens).long())
    chosen = [batches[int((i + 0.5) * len(batches) / count)] for i in range(count)]
    random.Random(0).shuffle(chosen)
    pad = torch.nn.utils.rnn.pad_sequence
    return [pad(batch, batch_first=True, padding_value=ESM2.pad).cuda() for batch in chosen]


def time_peer(encoder, step, batches):
    """The peer's batches are already on the GPU, and it has met every shape once before."""
    for layer in encoder.encoder.layer:
        layer.compile(dynamic=True)
    for _ in range(2):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for ids in batches:
            step(ids, ids != ESM2.pad)
        torch.cuda.synchronize()
    seconds = time.perf_counter() - began
    return sum(int((ids != ESM2.pad).sum()) for ids in batches), seconds


def peer_pretrain(work, batches, batch_tokens):
    model = EsmForMaskedLM.from_pretrained(work / "model", attn_implementation="sdpa")
    model.cuda().train()
    optimizer = torch.optim.AdamW(model.parameters(), 4e-5, fused=True)

    def step(ids, real):
        chosen = (torch.rand(ids.shape, device="cuda") < 0.15) & (ids > ESM2.unknown)
        with torch.autocast("cuda", torch.bfloat16):
            labels = ids.masked_fill(~chosen, -100)
            loss = model(ids.masked_fill(chosen, ESM2.mask), real, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return time_peer(model.esm, step, sorted_batches(work, batches, batch_tokens))


def peer_embed(work, batches, batch_tokens):
    options = {"attn_implementation": "sdpa", "dtype": torch.bfloat16}
    encoder = EsmForMaskedLM.from_pretrained(work / "model", **options).esm.cuda().eval()

    @torch.no_grad()
    def step(ids, real):
        hidden = encoder(ids, real).last_hidden_state
        return (hidden * real[..., None]).sum(1) / real.sum(1, keepdim=True)

    return time_peer(encoder, step, sorted_batches(work, batches, batch_tokens))


JOBS = {"pretrain": (peer_pretrain, our_pretrain), "embed": (peer_embed, our_embed)}
SIDES = ("peer", "bf16", "fp8")


def measure(model, job, side, work, arguments):
    batches = arguments.batches or TIMED_BATCHES.get(model, USUAL_TIMED_BATCHES)
    batch_tokens = arguments.batch_tokens
    if job == "pretrain":
        batch_tokens = min(batch_tokens, MOST_TRAINING_TOKENS.get(model, batch_tokens))
    peer, ours = JOBS[job]
    run = peer if side == "peer" else partial(ours, side)
    tokens, seconds = run(work, batches * (3 if job == "embed" else 1), batch_tokens)
    lengths = [len(protein) for protein in read_tokens(work)]
    flops = ModelFolder(work / "model").architecture.training_flops(lengths) / (
        3 if job == "embed" else 1
    )
    peak = place("cuda", "bf16").peak_flops or np.nan
    return {
        "model": model,
        "job": job,
        "side": side,
        "batch_tokens": batch_tokens,
        "tokens_per_second": round(tokens / seconds),
        "mfu": round(tokens / seconds * flops / sum(lengths) / peak, 3),
        "allocated_gib": round(torch.cuda.max_memory_allocated() / 2**30, 2),
        "reserved_gib": round(torch.cuda.max_memory_reserved() / 2**30, 2),
        "device": f"{torch.cuda.get_device_name()}, torch {torch.__version__}",
    }


def set_up(model, work, arguments):
    architecture = PRESETS[model].architecture
    architecture = dataclasses.replace(architecture, layers=arguments.layers or architecture.layers)
    (work / "model").mkdir(parents=True)
    save_model(work / "model", architecture, dict(random_weights(architecture, 0)), {})
    with open_source(arguments.fasta) as source:
        lines = [f">{r.id}\n{r.sequence[: architecture.context_residues]}\n" for r in source]
    random.Random(0).shuffle(lines)
    (work / "proteins.fasta").write_text("".join(lines))
    aminoflow.prepare(work / "proteins.fasta", work / "prepared")


def apart(function, *arguments):
    """In a process of its own, forked from this one, which never touches the GPU."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def compare(model, job, work, arguments):
    rates = {}
    for side in arguments.sides:
        result = apart(measure, model, job, side, work, arguments)
        rates[side] = result["tokens_per_second"]
        ratio = f"{rates[side] / rates['peer']:.3f} times the peer" if "peer" in rates else ""
        print(
            f"{model:10}{job:9}{side:5}{rates[side]:>11,} tokens/s, MFU {result['mfu']:.1%}, "
            f"{result['allocated_gib']} GiB ({result['reserved_gib']} reserved) {ratio}",
            flush=True,
        )
        if arguments.results:
            with arguments.results.open("a") as file:
                file.write(json.dumps(result) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("fasta")
    sizes = ["esm2-8m", "esm2-150m", "esm2-650m", "esm2-3b"]
    parser.add_argument("--models", nargs="+", default=sizes, choices=PRESETS)
    parser.add_argument("--jobs", nargs="*", default=list(JOBS), choices=JOBS)
    parser.add_argument("--sides", nargs="+", default=SIDES, choices=SIDES)
    parser.add_argument("--batch-tokens", type=int, default=32768)
    parser.add_argument("--layers", type=int, help="fewer layers, for a quick trial")
    parser.add_argument("--batches", type=int, help="how many to time")
    parser.add_argument("--work", type=Path, help="a folder to keep the models and data in")
    parser.add_argument("--results", type=Path, help="a file to add to, for chart.py")
    arguments = parser.parse_args()
    # A run this short would not compile by itself.
    os.environ.setdefault("AMINOFLOW_COMPILE", "1")
    for model in arguments.models:
        with tempfile.TemporaryDirectory() as scratch:
            work = (arguments.work or Path(scratch)) / model
            if not (work / "prepared").exists():
                apart(set_up, model, work, arguments)
            for job in arguments.jobs:
                compare(model, job, work, arguments)


if __name__ == "__main__":
    main()
