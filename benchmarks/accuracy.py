"""Our results beside the published ones, on ProteinGym's scans and FLIP's tasks.

    python benchmarks/accuracy.py DATA scans gb1 structure

DATA is the folder of published data that docs/development.md describes. Every setting is the
default. The two fine-tuning tasks want a GPU.
"""

import argparse
import csv
import tempfile
from pathlib import Path

from scipy.stats import spearmanr

import aminoflow

SCANS = [
    ("esm2-8m", "BLAT_ECOLX_Stiffler_2015.csv.gz", 0.399),
    ("esm2-8m", "IF1_ECOLI_Kelsic_2016.csv", 0.193),
    ("esm2-8m", "NUD15_HUMAN_Suiter_2020.csv", 0.299),
    ("esm2-8m", "UBE4B_MOUSE_Starita_2013.csv", 0.399),
    ("esm2-35m", "BLAT_ECOLX_Stiffler_2015.csv.gz", 0.557),
]


def spearman_of(data, work, model, file, precision="auto"):
    variants, scores = data / "variants" / file, work / "scores.csv"
    wildtype = variants.with_name(f"{file.partition('.')[0]}.fasta")
    aminoflow.score(wildtype, scores, variants=variants, model=model, precision=precision)
    with scores.open() as table:
        rows = list(csv.DictReader(table))
    measured = [float(row.get("DMS_score") or row["score"]) for row in rows]
    return spearmanr([float(row["log_ratio"]) for row in rows], measured).statistic


def scans(data, work, arguments):
    for model, file, published in SCANS:
        if model in arguments.models:
            found = spearman_of(data, work, model, file)
            print(f"{file}, {model}: Spearman {found:.4f}, published {published}", flush=True)


def gb1(data, work, arguments):
    table = data / "regression" / "gb1" / "three_vs_rest.csv.gz"
    metrics = aminoflow.finetune(table, work, model="esm2-8m", seed=arguments.seed)
    report("GB1", metrics, "spearman", 0.883)


def structure(data, work, arguments):
    folder = data / "residue" / "secondary_structure"
    labels = aminoflow.LabelOptions(
        label_fasta=folder / "sampled.fasta.gz", mask_fasta=folder / "mask.fasta.gz"
    )
    sequences = folder / "sequences.fasta.gz"
    metrics = aminoflow.finetune(
        sequences, work, model="esm2-8m", labels=labels, seed=arguments.seed
    )
    report("Secondary structure", metrics, "accuracy", 0.761)


def report(task, metrics, name, published):
    ours, baseline = metrics["test"][name], metrics["baseline"][name]
    print(f"{task}: test {name} {ours:.4f}, baseline {baseline:.4f}, published {published}")


def main():
    tasks = {task.__name__: task for task in (scans, gb1, structure)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("tasks", nargs="+", choices=tasks)
    parser.add_argument(
        "--models", nargs="+", default=["esm2-8m", "esm2-35m"], help="for the scans"
    )
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for name in arguments.tasks:
        with tempfile.TemporaryDirectory() as work:
            tasks[name](arguments.data, Path(work), arguments)


if __name__ == "__main__":
    main()
