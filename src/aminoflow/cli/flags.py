"""Flags that several commands share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from aminoflow.choices import Device, Long, Precision

Command = Callable[..., None]

ModelFlag = Annotated[
    str, typer.Option("--model", help="A preset such as esm2-8m, a Hugging Face id, or a folder.")
]
DeviceFlag = Annotated[Device, typer.Option("--device", help="Where the model runs.")]
PrecisionFlag = Annotated[
    Precision,
    typer.Option(
        "--precision",
        help="auto is bf16 on a GPU that has it, else fp32. fp8 needs an H100 or H200.",
    ),
]
LongFlag = Annotated[
    Long, typer.Option("--long", help="What to do with sequences past the model's context.")
]
NprocFlag = Annotated[
    int, typer.Option("--nproc", help="Processes to start on this machine, one for each device.")
]
SeedFlag = Annotated[int, typer.Option("--seed", help="Seed of every random choice.")]
InputArgument = Annotated[
    str, typer.Argument(metavar="INPUT", help="FASTA or a table; - for standard input.")
]
OutputFolderFlag = Annotated[Path, typer.Option("-o", "--output", help="The folder to write.")]
OutputTableFlag = Annotated[
    Path, typer.Option("-o", "--output", help="A .csv, .tsv, .parquet or .xlsx file.")
]
BatchTokensFlag = Annotated[
    int | None, typer.Option("--batch-tokens", help="Tokens a batch; the default suits the device.")
]
MicroBatchFlag = Annotated[
    int | None,
    typer.Option(
        "--micro-batch-tokens", help="Most tokens a pass. It changes memory, not results."
    ),
]
CheckpointEveryFlag = Annotated[
    int | None,
    typer.Option("--checkpoint-every", help="In steps; the default is every ten minutes."),
]
ActivationCheckpointingFlag = Annotated[
    bool, typer.Option("--activation-checkpointing", help="Save memory by recomputing each block.")
]


def with_flags(**groups: Callable[..., object]) -> Callable[[Command], Command]:
    """Replace each named parameter of a command by the flags of the function that builds it.

    Where the command has a parameter of its own with a flag's name, that flag is left out.
    """

    def decorate(command: Command) -> Command:
        own = inspect.signature(command).parameters
        taken = own.keys() - groups.keys()
        flags = {
            name: [f for f in inspect.signature(build).parameters.values() if f.name not in taken]
            for name, build in groups.items()
        }

        @functools.wraps(command)
        def run(**given: Any) -> None:
            for name, build in groups.items():
                given[name] = build(**{flag.name: given.pop(flag.name) for flag in flags[name]})
            command(**given)

        parameters = [
            flag.replace(kind=inspect.Parameter.KEYWORD_ONLY)
            for name, parameter in own.items()
            for flag in flags.get(name, [parameter])
        ]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {flag.name: flag.annotation for flag in parameters}
        return run

    return decorate
