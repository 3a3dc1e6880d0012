"""A loaded model answering queries in packed batches. The commands and the server all use it."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aminoflow.errors import InputError, WorkError, require_at_least
from aminoflow.models.folder import ModelFolder
from aminoflow.models.kernels.replay import SMALL_SIZES_TOKENS, Replayed
from aminoflow.models.packing import Packed, Query, cost_tokens, pack
from aminoflow.protein.lanes import in_lanes
from aminoflow.training.devices import Placement, Readback, is_out_of_memory, naming_out_of_memory

log = logging.getLogger(__name__)

# From a batch's hidden vectors [T, D] to rows of results, such as `lambda h, batch: batch.mean(h)`.
Readout = Callable[[Tensor, Packed], Tensor]
Rows = NDArray[np.float32]

# A GPU needs large batches to stay busy. A CPU is fastest while a batch stays in its cache.
BATCH_TOKENS = {"cuda": 32768, "cpu": 2048}
OTHER_BATCH_TOKENS = 8192
# A wider model keeps every core busy, and one core would take long to finish its batch at Ctrl-C.
WIDEST_IN_LANES = 480
MOST_REPLAYED_ELEMENTS = 32768 * 480


class Runner:
    def __init__(
        self,
        folder: ModelFolder,
        placement: Placement,
        batch_tokens: int | None = None,
        layer: int | None = None,
    ) -> None:
        require_at_least(1, batch_tokens=batch_tokens)
        _keep_few_cpu_kernels()
        self.folder, self.placement = folder, placement
        self.architecture = folder.architecture
        self.batch_tokens = batch_tokens or default_batch_tokens(placement)
        layer = resolve_layer(layer, self.architecture.layers)
        if placement.fp8:
            _check_head_for_fp8(folder)
        with naming_out_of_memory(placement):
            self.esm = folder.load(placement.device, placement.dtype)
            self.expect(0)
            if placement.fp8:
                from aminoflow.models.fp8_block import round_blocks

                round_blocks(self.esm)
        self._hidden: Callable[[Packed], Tensor] = partial(self.esm.hidden, layer=layer)
        self.head = folder.load_head(placement.device)

    def expect(self, tokens: float) -> None:
        """Say how much work lies ahead, so that the model is compiled if that will repay itself."""
        placement = self.placement
        self.esm.compute_in(placement.dtype, placement.device, tokens, placement.fp8)

    def hasten_small_batches(self) -> None:
        """Spend a few seconds now on the latency of small batches, where the kernels allow it."""
        if self.esm.ops.replayable:
            with naming_out_of_memory(self.placement):
                self._replay([size for size in SMALL_SIZES_TOKENS if size <= self.batch_tokens])

    def hasten_full_batches(self) -> None:
        """For a small model, whose full batches also run faster than Python can launch them."""
        small = self.batch_tokens * self.architecture.width <= MOST_REPLAYED_ELEMENTS
        if self.esm.ops.replayable and small:
            try:
                self._replay([self.batch_tokens])
            except RuntimeError as error:
                # Launched batches shrink until they fit.
                if not is_out_of_memory(error):
                    raise

    def _replay(self, sizes_tokens: list[int]) -> None:
        device = self.placement.device
        self._hidden = Replayed(self._hidden, self.architecture, device, sizes_tokens)

    def cost(self, query: Query) -> int:
        return cost_tokens(query, self.architecture.context_tokens)

    def batches(self, queries: Iterable[Query]) -> Iterator[list[Query]]:
        """Fill batches in arrival order. With no padding there is nothing to gain by sorting."""
        # Not the limit that `launch` lowers: a resumed run must cut the same batches.
        limit, tokens = self.batch_tokens, 0
        batch: list[Query] = []
        for query in queries:
            cost = self.cost(query)
            if batch and tokens + cost > limit:
                yield batch
                batch, tokens = [], 0
            batch.append(query)
            tokens += cost
        if batch:
            yield batch

    def stream(self, batches: Iterable[Sequence[Query]], read: Readout) -> Iterator[Rows]:
        """Each batch's rows. The next batch is made and queued before they are waited for."""
        if self.placement.device.type == "cpu" and self.architecture.width <= WIDEST_IN_LANES:
            yield from in_lanes(lambda batch: collect(self.launch(batch, read)), batches)
            return
        waiting = None
        for batch in batches:
            launched = self.launch(batch, read)
            if waiting:
                yield collect(waiting)
            waiting = launched
        if waiting:
            yield collect(waiting)

    def run(self, queries: Iterable[Query], read: Readout) -> Rows:
        return np.concatenate(list(self.stream(self.batches(queries), read)))

    @torch.no_grad()
    def launch(self, queries: Sequence[Query], read: Readout) -> list[Readback]:
        """Queue one batch on the device, in halves if memory is short, without waiting for it."""
        tokens = sum(map(self.cost, queries))
        if tokens <= self.batch_tokens or len(queries) == 1:
            try:
                batch = pack(queries, self.architecture, self.placement.device)
                return [Readback(read(self._hidden(batch), batch))]
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            problem = f"{self.placement.device_name} ran out of memory on {tokens:,} tokens"
            if len(queries) == 1:
                raise WorkError(
                    f"{problem} of one sequence",
                    fix="Use a smaller model, a device with more memory, or --long truncate.",
                )
            self.batch_tokens = tokens // 2
            log.warning("%s; carrying on with batches of %s", problem, f"{self.batch_tokens:,}")
        return [part for smaller in self.batches(queries) for part in self.launch(smaller, read)]

    def require_finite(self, rows: Rows) -> Rows:
        if not np.isfinite(rows).all():
            raise WorkError(
                "gave results that are not finite numbers",
                file=self.folder.name,
                fix="Its weights are probably damaged. Copy or train the model again.",
            )
        return rows

    def read_predictions(self, hidden_td: Tensor, batch: Packed) -> Tensor:
        assert self.head is not None
        return self.head.predictions(self.head(self.head.features(hidden_td, batch)))

    def read_log_probabilities(self, hidden_td: Tensor, batch: Packed) -> Tensor:
        return self.esm.logits(batch.each(hidden_td)).log_softmax(dim=-1)


def read_mean(hidden_td: Tensor, batch: Packed) -> Tensor:
    return batch.mean(hidden_td)


def read_each(hidden_td: Tensor, batch: Packed) -> Tensor:
    return batch.each(hidden_td)


def collect(launched: Sequence[Readback]) -> Rows:
    return np.concatenate([part.wait() for part in launched])


def default_batch_tokens(placement: Placement) -> int:
    return BATCH_TOKENS.get(placement.device.type, OTHER_BATCH_TOKENS)


def _check_head_for_fp8(folder: ModelFolder) -> None:
    if folder.has_frozen_encoder:
        raise InputError(
            "has a head on a frozen encoder, which magnifies FP8's rounding until it is of no use",
            file=folder.name,
            fix="Leave out --precision.",
        )
    if folder.head_spec:
        log.warning(
            "%s was validated without FP8; run `aminoflow evaluate` with and without "
            "--precision fp8 before you rely on its predictions",
            folder.name,
        )


def _keep_few_cpu_kernels() -> None:
    # oneDNN keeps a kernel for each of the last 1,024 shapes. Packed batches rarely repeat one, so
    # memory would creep up for thousands of batches, for no gain.
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "16")


def resolve_layer(layer: int | None, layers: int) -> int:
    if layer is None:
        return layers
    if not -layers - 1 <= layer <= layers:
        raise InputError(
            f"--layer is {layer}, and this model has {layers} layers",
            fix=f"Give 0 (the token embeddings) to {layers}, or count back from -1 (the last).",
        )
    return layer % (layers + 1)
