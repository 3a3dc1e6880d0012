from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from aminoflow.choices import Optimizer, Parallel
from aminoflow.cli import flags


def command(
    data: Annotated[Path, Argument(metavar="DIR", help="A folder that `prepare` wrote.")],
    output: flags.OutputFolderFlag,
    model: Annotated[
        str,
        Option("--model", help="esm1nv, tiny, an ESM-2 preset, a Hugging Face id or a folder."),
    ],
    warm_start: Annotated[
        bool, Option("--warm-start", help="Start from the model's weights, not random ones.")
    ] = False,
    steps: Annotated[int | None, Option(help="Optimiser steps in the whole run.")] = None,
    batch_tokens: Annotated[int | None, Option(help="Tokens a step, over all ranks.")] = None,
    optimizer: Annotated[
        Optimizer, Option(help="muon updates the blocks' matrices, and AdamW the rest.")
    ] = "adamw",
    learning_rate: Annotated[float | None, Option(help="The schedule's peak.")] = None,
    warmup_steps: Annotated[int | None, Option(help="Steps to reach the peak.")] = None,
    dropout: Annotated[float | None, Option(help="Dropout on hidden vectors.")] = None,
    seed: flags.SeedFlag = 0,
    checkpoint_every: flags.CheckpointEveryFlag = None,
    validate_every: Annotated[int | None, Option(help="In steps; 0 for never.")] = None,
    micro_batch_tokens: flags.MicroBatchFlag = None,
    activation_checkpointing: flags.ActivationCheckpointingFlag = False,
    parallel: Annotated[
        Parallel, Option(help="auto shards (fsdp) only a model too large to copy (ddp).")
    ] = "auto",
    nproc: flags.NprocFlag = 1,
    device: flags.DeviceFlag = "auto",
    precision: flags.PrecisionFlag = "auto",
) -> None:
    """Pretrain a masked language model.

    Settings that are not given come from the model's published recipe. Run the same command again
    to resume, or with more --steps to extend a finished run.
    """
    arguments = dict(locals())
    from aminoflow.protein.pretrain import pretrain

    pretrain(**arguments)
