"""Running a model over a whole file in parts, which ranks share and a killed run keeps."""

import json
import logging
import shutil
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from aminoflow import atomic
from aminoflow.errors import InputError, WorkError
from aminoflow.formats import read_stamped, stamp
from aminoflow.models.packing import Query
from aminoflow.progress import track
from aminoflow.protein.runner import Readout, Rows, Runner
from aminoflow.sequences.reader import Source, Survey
from aminoflow.sequences.records import Record
from aminoflow.training.ranks import Ranks
from aminoflow.training.run_folder import lasting_folder, require_shared, sole_writer

log = logging.getLogger(__name__)

FORMAT, FORMAT_VERSION = "aminoflow-parts", 1
MARKER = "parts.json"
BATCHES_A_PART = 8

# Records, and for each of them its rows of results.
Results = Iterator[tuple[list[Record], list[Rows]]]


@dataclass(frozen=True, kw_only=True)
class Bulk:
    runner: Runner
    source: Source
    survey: Survey
    query: Callable[[str], Query]
    read: Readout
    per_residue: bool
    settings: Mapping[str, object]
    """Whatever else decides the results. Parts made under other settings are not reused."""
    title: str

    @contextmanager
    def run(self, output: Path, ranks: Ranks) -> Iterator[Results | None]:
        """Compute what is missing, then give the leader all the results, in the input's order."""
        folder = lasting_folder(output) or output.with_name(f"{output.name}.partial")
        with ExitStack() as stack:
            if ranks.leader:
                _require_ours(folder)
                atomic.make_folder(folder)
                stack.enter_context(sole_writer(folder))
                self._claim(folder)
            require_shared(folder, ranks)
            self._compute(folder, ranks)
            ranks.barrier()
            yield self._results(folder) if ranks.leader else None
            if ranks.leader:
                _clear(folder)
                shutil.rmtree(folder, ignore_errors=True)

    def _claim(self, folder: Path) -> None:
        runner = self.runner
        key = json.dumps(
            [
                self.survey.digest,
                runner.folder.fingerprint(),
                runner.placement.precision,
                runner.batch_tokens,
                self.settings,
            ]
        )
        marker = folder / MARKER
        if marker.exists() and read_stamped(marker, FORMAT, FORMAT_VERSION).get("key") != key:
            log.warning("%s is from other input or settings, so the work starts again", folder)
            _clear(folder)
        atomic.write_json(marker, {**stamp(FORMAT, FORMAT_VERSION), "key": key})

    def _compute(self, folder: Path, ranks: Ranks) -> None:
        runner, survey = self.runner, self.survey
        done = dict(ranks.gather([_place(path) for path in _parts(folder)])[0])
        finished = sum(done.values())
        if finished:
            log.info(
                "Resuming: %s of %s sequences are done", f"{finished:,}", f"{survey.records:,}"
            )
        tokens = (survey.residues + 2 * survey.records) * (1 - finished / survey.records)
        runner.expect(tokens / ranks.size)
        runner.hasten_full_batches()
        # For each batch on its way: its size, and the file to write if it ends a part.
        queued: deque[tuple[int, Path | None]] = deque()

        def our_batches() -> Iterator[list[Query]]:
            missing = ((first, part) for first, part in self._cut() if first not in done)
            while turn := list(islice(missing, ranks.size)):
                for first, part in turn[ranks.rank :][:1]:
                    path = folder / f"part-{first:012}-{sum(map(len, part))}.npy"
                    for batch in part:
                        queued.append((len(batch), path if batch is part[-1] else None))
                        yield batch
                others = turn[: ranks.rank] + turn[ranks.rank + 1 :]
                if others:
                    advance(sum(len(batch) for _, part in others for batch in part))
                # Ranks that drifted apart would time out while waiting at the end.
                ranks.barrier()

        with track(self.title, survey.records, "sequences", finished) as advance:
            gathered: list[Rows] = []
            for rows in runner.stream(our_batches(), self.read):
                count, path = queued.popleft()
                gathered.append(runner.require_finite(rows))
                if path:
                    with atomic.replacing(path) as scratch, scratch.open("wb") as file:
                        np.save(file, np.concatenate(gathered))
                    gathered.clear()
                advance(count)

    def _cut(self) -> Iterator[tuple[int, list[list[Query]]]]:
        """Each part's first record and its batches. The cuts do not depend on the ranks."""
        batches = self.runner.batches(self.query(record.sequence) for record in self.source)
        first = 0
        # A vector for every residue makes even one batch a large part.
        while part := list(islice(batches, 1 if self.per_residue else BATCHES_A_PART)):
            yield first, part
            first += sum(map(len, part))

    def _results(self, folder: Path) -> Results:
        records, position = iter(self.source), 0
        for path in _parts(folder):
            first, count = _place(path)
            some = list(islice(records, count))
            sizes = [1] * len(some)
            if self.per_residue:
                sizes = [(q := self.query(record.sequence)).stop - q.start for record in some]
            try:
                rows = np.load(path)
            except (OSError, ValueError, EOFError):
                rows = None
            if rows is None or first != position or len(rows) != sum(sizes):
                path.unlink()
                raise _incomplete(folder)
            position += count
            yield some, np.split(rows, np.cumsum(sizes)[:-1])
        if position != self.survey.records or next(records, None):
            raise _incomplete(folder)


def _parts(folder: Path) -> list[Path]:
    return sorted(folder.glob("part-*.npy"))


def _place(part: Path) -> tuple[int, int]:
    """A part's first record, and how many it has."""
    _, first, count = part.stem.split("-")
    return int(first), int(count)


def _clear(folder: Path) -> None:
    for part in _parts(folder):
        part.unlink()


def _require_ours(folder: Path) -> None:
    if folder.is_dir() and not (folder / MARKER).exists() and any(folder.glob("[!.]*")):
        raise InputError(
            "is needed for unfinished results, but holds other files",
            file=folder,
            fix="Move it, or choose another output name.",
        )


def _incomplete(folder: Path) -> WorkError:
    return WorkError(
        "a part is damaged or missing, or the input changed during the run",
        file=folder,
        fix="Run the same command again to redo what is needed.",
    )
