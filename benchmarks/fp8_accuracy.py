"""What `--precision fp8` changes, with published weights: embeddings, and BLAT's scores.

    python benchmarks/fp8_accuracy.py DATA --models esm2-8m esm2-650m

DATA is the folder of published data that docs/development.md describes. Without a GPU, FP8 is
emulated: the product's own weights and scales, and the same roundings, with torch's arithmetic.
"""

import argparse
import random
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from accuracy import spearman_of
from torch.nn import functional

import aminoflow
from aminoflow.models.folder import ModelFolder
from aminoflow.models.fp8_block import Fp8Block, round_blocks
from aminoflow.models.kernels import attention, fp8
from aminoflow.sequences.reader import open_source

BLAT = "BLAT_ECOLX_Stiffler_2015.csv.gz"


@contextmanager
def fp8_or_emulated():
    """Gives the precision to ask for."""
    if torch.cuda.is_available():
        yield "fp8"
        return
    load = ModelFolder.load

    def load_rounded(*arguments):
        esm = load(*arguments)
        round_blocks(esm)
        return esm

    def multiply(a, a_scale, b, b_scale, dtype, bias):
        return torch.addmm(bias, a.to(dtype), b.to(dtype).t(), alpha=float(a_scale * b_scale))

    def attend(block, qkv, layout):
        return (attention.portable(qkv, layout).float() * block.attention_gain).to(fp8.VALUES)

    def widen(block, x):
        wide = functional.gelu(block.up(x).float(), approximate="tanh")
        return (wide * block.gelu_gain).to(fp8.VALUES)

    with ExitStack() as stack:
        stack.enter_context(patch.object(ModelFolder, "load", load_rounded))
        stack.enter_context(patch.object(fp8, "multiply", multiply))
        stack.enter_context(patch.multiple(Fp8Block, attend=attend, widen=widen))
        yield "bf16"


def compare(model, data, work, with_scan):
    def results(precision):
        aminoflow.embed(work / "in.fasta", work / "out.npz", model=model, precision=precision)
        vectors = np.load(work / "out.npz")["embeddings"]
        spearman = spearman_of(data, work, model, BLAT, precision) if with_scan else np.nan
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True), spearman

    exact, exact_spearman = results("fp32")
    with fp8_or_emulated() as precision:
        rounded, spearman = results(precision)
    cosines = (exact * rounded).sum(1)
    print(
        f"{model}, {'real' if precision == 'fp8' else 'emulated'}: cosine with fp32 of "
        f"{len(cosines):,} embeddings: mean {cosines.mean():.4f}, lowest {cosines.min():.4f}, "
        f"{(cosines < 0.995).sum()} under 0.995. BLAT {spearman:.4f}, in fp32 {exact_spearman:.4f}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--models", nargs="+", default=["esm2-8m"])
    parser.add_argument("--sequences", type=int, default=20_000)
    parser.add_argument("--no-scan", action="store_true")
    arguments = parser.parse_args()
    with open_source(arguments.data / "fasta" / "DB.fasta.gz") as source:
        sample = random.Random(0).sample(list(source), arguments.sequences)
    with tempfile.TemporaryDirectory() as work:
        Path(work, "in.fasta").write_text("".join(f">{r.id}\n{r.sequence}\n" for r in sample))
        for model in arguments.models:
            compare(model, arguments.data, Path(work), not arguments.no_scan)


if __name__ == "__main__":
    main()
