"""Masked-language modelling on prepared data, as a workload of the training loop."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from aminoflow.models.architecture import Architecture
from aminoflow.models.packing import pack, upload
from aminoflow.protein import masking
from aminoflow.protein.masking import Masked
from aminoflow.protein.queries import protein_query
from aminoflow.protein.recipes import Recipe
from aminoflow.sequences.prepared.background import read_ahead
from aminoflow.sequences.prepared.sampling import draw
from aminoflow.sequences.prepared.shards import Prepared
from aminoflow.training.devices import Placement
from aminoflow.training.muon import Muon
from aminoflow.training.ranks import Ranks
from aminoflow.training.schedules import decay_groups
from aminoflow.training.workload import Batch

Totals = NDArray[np.float64]

# A fixed sample, masked the same way in every run, so that runs can be compared.
VALIDATION_SEQUENCES, VALIDATION_SEED, VALIDATION_GROUP = 1024, 0, 64


@dataclass
class LanguageModelling:
    data: Prepared
    architecture: Architecture
    recipe: Recipe
    seed: int
    ranks: Ranks
    placement: Placement
    unit = "tokens"

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        muon, decay = self.recipe.optimizer == "muon", self.recipe.weight_decay
        # By the number of matrices that each weight holds for Muon. 0 is for AdamW.
        weights = defaultdict(list)
        for name, weight in model.named_parameters():
            is_matrix = muon and name.startswith("blocks.") and weight.ndim == 2
            weights[0 if not is_matrix else 3 if ".qkv." in name else 1].append(weight)
        groups = [
            group
            for parts, some in weights.items()
            for group in decay_groups(some, weight_decay=decay, muon_parts=parts)
        ]
        kind = Muon if muon else torch.optim.AdamW
        return kind(groups, betas=(0.9, 0.98), eps=1e-8, fused=self.placement.fuses_optimizers)

    def learning_rate(self, step: int) -> float:
        return self.recipe.schedule()(step)

    def batches(self, steps_done: int, position: int) -> Iterator[Batch[Masked]]:
        # The published batch takes as long to build as a small model takes to train on it.
        with read_ahead(self._global_batches(steps_done, position), depth=1) as batches:
            yield from batches

    def _global_batches(self, steps_done: int, position: int) -> Iterator[Batch[Masked]]:
        """Every rank builds the whole batch and keeps its share, so ranks cannot change it."""
        context = self.architecture.context_tokens
        stream = draw(self.data.split("train"), self.seed, position)
        sequence = next(stream)
        for step in count(steps_done + 1):
            sequences: list[bytes] = []
            room = self.recipe.batch_tokens
            while (tokens := min(len(sequence) + 2, context)) <= room or not sequences:
                sequences.append(sequence)
                room -= tokens
                sequence = next(stream)
            position += len(sequences)
            yield self._batch(sequences, np.random.default_rng([self.seed, step]), position)

    def loss_sum(self, model: nn.Module, share: Masked, part: slice) -> Tensor:
        return self._losses(model, share[part]).sum()

    def idle(self, model: nn.Module) -> Tensor:
        query = protein_query("M", self.architecture)
        logits: Tensor = model(pack([query], self.architecture, self.placement.device))
        return logits

    def validation_batches(self) -> Iterator[Batch[Masked]]:
        split = self.data.split("validation")
        sample = islice(draw(split, VALIDATION_SEED), min(split.clusters, VALIDATION_SEQUENCES))
        random = np.random.default_rng(VALIDATION_SEED)
        while sequences := list(islice(sample, VALIDATION_GROUP)):
            yield self._batch(sequences, random, 0)

    def assess(self, model: nn.Module, share: Masked, part: slice) -> Totals:
        losses = self._losses(model, share[part]).cpu().numpy()
        return masking.loss_totals(losses, share[part], self.architecture.alphabet)

    def summarise(self, findings: Sequence[Totals]) -> dict[str, float | None]:
        return masking.perplexities(np.sum(findings, axis=0))

    def describe(self, loss: float) -> dict[str, float]:
        return {"perplexity": masking.perplexity(loss)}

    def unigram_perplexity(self) -> float | None:
        """Of the training set's letter frequencies, at the validation sample's mask tokens."""
        alphabet = self.architecture.alphabet
        counts = np.ones(len(alphabet.tokens))
        for letter, seen in self.data.split("train").letter_counts.items():
            counts[alphabet.ids(letter)] += seen
        losses = -np.log(counts / counts.sum()).astype(np.float32)
        shares = [batch.share for batch in replace(self, ranks=Ranks()).validation_batches()]
        totals = [masking.loss_totals(losses[m.original[m.chosen]], m, alphabet) for m in shares]
        return self.summarise(totals)["masked_perplexity"]

    def _batch(
        self, sequences: Sequence[bytes], random: np.random.Generator, position: int
    ) -> Batch[Masked]:
        alphabet, context = self.architecture.alphabet, self.architecture.context_tokens
        cropped = [masking.crop(alphabet.encode(s), context, random) for s in sequences]
        masked = masking.mask(cropped, alphabet, random)
        lengths = masked.lengths
        ours = self.ranks.share(lengths)
        return Batch(
            share=masked[ours],
            sizes=lengths[ours],
            size=sum(lengths),
            loss_terms=max(1, int(masked.chosen.sum())),
            flops=self.architecture.training_flops(lengths),
            position=position,
        )

    def _losses(self, model: nn.Module, masked: Masked) -> Tensor:
        device = self.placement.device
        batch = pack(masked.queries(), self.architecture, device)
        # Logits are needed only where the loss is taken.
        batch = replace(batch, rows=upload(np.flatnonzero(masked.chosen), device))
        targets = upload(masked.original[masked.chosen].astype(np.int64), device)
        return functional.cross_entropy(model(batch), targets, reduction="none")
