"""The whole `embed` command, from FASTA to Parquet, beside the rate of its model alone.

    python benchmarks/whole_embed.py DB.fasta.gz --model esm2-650m

The file is repeated to 200,000 proteins. Start-up lasts until the first part of the results is on
the disk, and the rest until the process has ended. The model alone runs batches that are already on
the GPU, from all through the file. A preset gets random weights.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import pyarrow.parquet as pq
import torch

from aminoflow.models.architecture import PRESETS
from aminoflow.models.esm import random_weights
from aminoflow.models.folder import ModelFolder, save_model
from aminoflow.models.packing import pack
from aminoflow.protein.queries import protein_query
from aminoflow.protein.runner import Runner
from aminoflow.sequences.reader import open_source
from aminoflow.training.devices import place

SAMPLED_BATCHES = 64


def run_command(work, model, precision, to_the_end):
    """Seconds to start, the proteins done by then, and seconds after that."""
    parts = work / "out.parquet.partial"
    shutil.rmtree(parts, ignore_errors=True)
    command = [sys.executable, "-m", "aminoflow", "embed", work / "in.fasta", "--model", model]
    command += ["-o", work / "out.parquet", "--precision", precision]
    variables = {**os.environ, "TRITON_CACHE_DIR": str(work / "compiled")}
    began = time.perf_counter()
    with subprocess.Popen(command, env=variables) as process:
        while not (first := min(parts.glob("part-*.npy"), default=None)):
            if process.poll() is not None:
                sys.exit("embed ended before it had started")
            time.sleep(0.01)
        started = time.perf_counter()
        if not to_the_end:
            process.kill()
    if to_the_end and process.returncode:
        sys.exit("embed failed")
    return started - began, int(first.stem.split("-")[-1]), time.perf_counter() - started


@torch.no_grad()
def model_rate(runner, queries):
    every = list(runner.batches(queries))
    sample = every[:: max(1, len(every) // SAMPLED_BATCHES)]
    batches = [pack(batch, runner.architecture, runner.placement.device) for batch in sample]
    for some in (batches[:10], batches):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for batch in some:
            batch.mean(runner._hidden(batch))
        torch.cuda.synchronize()
    return sum(len(batch.tokens) for batch in batches) / (time.perf_counter() - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("fasta")
    parser.add_argument("--model", default="esm2-650m", help="a preset or a folder")
    parser.add_argument("--precision", default="bf16")
    parser.add_argument("--sequences", type=int, default=200_000)
    arguments = parser.parse_args()
    with open_source(arguments.fasta) as source:
        proteins = [record.sequence for record in source]
    with tempfile.TemporaryDirectory() as scratch:
        work, model = Path(scratch), arguments.model
        with (work / "in.fasta").open("w") as file:
            for number, protein in enumerate(islice(cycle(proteins), arguments.sequences)):
                file.write(f">{number}\n{protein}\n")
        if model in PRESETS:
            architecture, model = PRESETS[model].architecture, work / "model"
            model.mkdir()
            save_model(model, architecture, dict(random_weights(architecture, 0)), {})
        cold, *_ = run_command(work, model, arguments.precision, False)
        warm, early, seconds = run_command(work, model, arguments.precision, True)
        assert pq.read_metadata(work / "out.parquet").num_rows == arguments.sequences
        print(f"Start-up: {cold:.1f} s cold, {warm:.1f} s warm; then {seconds:.1f} s", flush=True)
        runner = Runner(ModelFolder(model), place("cuda", arguments.precision))
    runner.expect(float("inf"))
    runner.hasten_full_batches()
    queries = [protein_query(protein, runner.architecture) for protein in proteins]
    costs = [runner.cost(query) for query in queries]
    whole = sum(islice(cycle(costs), early, arguments.sequences)) / seconds
    alone = model_rate(runner, queries)
    print(f"{whole:,.0f} tokens/s, which is {whole / alone:.1%} of the model's {alone:,.0f}")


if __name__ == "__main__":
    main()
