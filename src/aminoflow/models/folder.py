"""A model on disk: transformers' files, plus aminoflow.json and a fine-tuned model's head."""

import dataclasses
import hashlib
import json
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from aminoflow import atomic
from aminoflow.choices import Task, require_choice
from aminoflow.errors import InputError
from aminoflow.formats import read_json, read_stamped, stamp
from aminoflow.models import hub
from aminoflow.models import transformers_layout as layout
from aminoflow.models.architecture import Architecture
from aminoflow.models.esm import Esm, empty_esm, rotary_frequencies
from aminoflow.models.heads import HeadSpec, TaskHead

log = logging.getLogger(__name__)

FORMAT, FORMAT_VERSION = "aminoflow-model", 1
CONFIG, CARD, WEIGHTS, HEAD = (
    "config.json",
    "aminoflow.json",
    "model.safetensors",
    "head.safetensors",
)
TOKENIZER, VOCABULARY = "tokenizer_config.json", "vocab.txt"
FILES = (CONFIG, WEIGHTS, HEAD, TOKENIZER, VOCABULARY)
_COPY_AGAIN = "Copy or download the model again."


class ModelFolder:
    """Opening one reads its small files and checks the weights' names. Weights load on demand."""

    def __init__(self, model: str | PathLike[str]) -> None:
        self.name = str(model)
        repository = hub.repository_of(model)
        self.path = hub.download(repository) if repository else Path(model).expanduser()
        if not (self.path / CONFIG).exists():
            raise InputError(
                f"holds no model ({CONFIG} is missing)",
                file=self.name,
                fix="Check the path. If a run was stopped there, run it again to finish it.",
            )
        card = self.path / CARD
        self.card = read_stamped(card, FORMAT, FORMAT_VERSION) if card.exists() else {}
        if not self.card and (self.path / HEAD).exists():
            raise InputError(f"has a head but no {CARD}", file=self.name, fix=_COPY_AGAIN)
        self.architecture = layout.from_config(read_json(self.path / CONFIG), self.path / CONFIG)
        self.head_spec = _head_spec(self.card["head"], card) if self.card.get("head") else None
        self._files = self._weight_files(pickles=repository in hub.PICKLED_REPOSITORIES)
        self._readers = {
            layout.usual_name(name): read
            for file in self._files
            for name, read in _tensor_readers(file).items()
        }
        self.has_language_head = "lm_head.dense.weight" in self._readers
        self._check_nothing_is_ignored()

    def require_language_head(self, purpose: str) -> None:
        if not self.has_language_head:
            raise InputError(
                f"has no language-model head, which {purpose} needs",
                file=self.name,
                fix="Use a pretrained model, such as esm2-650m.",
            )

    @property
    def has_frozen_encoder(self) -> bool:
        """Whether fine-tuning trained its head alone."""
        training = self.card.get("training")
        return isinstance(training, dict) and training.get("method") == "frozen"

    def scoring_warning(self) -> str | None:
        """Why zero-shot scores from this model deserve doubt, if they do."""
        if self.head_spec is None or self.has_frozen_encoder:
            return None
        return "the model was fine-tuned for another task, which may have harmed its scores"

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """The encoder's tensors under our names, one at a time, in fp32."""
        for name, empty in (
            empty_esm(self.architecture, self.has_language_head).state_dict().items()
        ):
            names = layout.stored_names(name)
            if missing := [stored for stored in names if stored not in self._readers]:
                yield name, self._stand_in(name, empty, missing[0])
                continue
            parts = [self._readers[stored]().float() for stored in names]
            expected = (len(empty) // len(parts), *empty.shape[1:])
            for stored, part in zip(names, parts, strict=True):
                if part.shape != expected:
                    raise InputError(
                        f"{stored} has shape {tuple(part.shape)}, and {CONFIG} implies {expected}",
                        file=self.name,
                        fix=_COPY_AGAIN,
                    )
            yield name, torch.cat(parts)

    def load(self, device: torch.device, matrix_dtype: torch.dtype = torch.float32) -> Esm:
        """`matrix_dtype` is how the blocks' matrices are held; bf16 suits frozen ones."""
        esm = empty_esm(self.architecture, self.has_language_head)
        weights = {}
        for name, tensor in self.weights():
            is_matrix = name.startswith("blocks.") and "norm" not in name
            weights[name] = tensor.to(device).to(matrix_dtype if is_matrix else torch.float32)
        esm.load_state_dict(weights, assign=True)
        return esm.eval()

    def load_head(self, device: torch.device) -> TaskHead | None:
        if self.head_spec is None:
            return None
        head = TaskHead(self.head_spec, self.architecture.width)
        weights = {name: read() for name, read in _tensor_readers(self.path / HEAD).items()}
        try:
            head.load_state_dict(weights)
        except RuntimeError as error:
            raise InputError(
                f"does not match the head that {CARD} describes",
                file=self.path / HEAD,
                fix=_COPY_AGAIN,
            ) from error
        return head.to(device).eval()

    @cached_property
    def digest(self) -> str:
        """Of everything that decides the model's answers, wherever the folder lies."""
        whole = hashlib.sha256(json.dumps(self.card.get("head"), sort_keys=True).encode())
        for path in self._deciding_files():
            with path.open("rb") as file:
                whole.update(hashlib.file_digest(file, "sha256").digest())
        return f"sha256:{whole.hexdigest()}"

    def fingerprint(self) -> list[tuple[str, int, int]]:
        """Changes when the model does, and unlike the digest costs no pass over its weights."""
        files = [(path.resolve(), path.stat()) for path in self._deciding_files()]
        return [(str(path), status.st_size, status.st_mtime_ns) for path, status in files]

    def _deciding_files(self) -> list[Path]:
        return [self.path / CONFIG, *self._files, *([self.path / HEAD] if self.head_spec else [])]

    def _weight_files(self, pickles: bool) -> list[Path]:
        patterns = [WEIGHTS, "model-*-of-*.safetensors", *(["pytorch_model*.bin"] * pickles)]
        for pattern in patterns:
            if files := sorted(self.path.glob(pattern)):
                return files
        raise InputError(
            f"has no {WEIGHTS}",
            file=self.name,
            fix="aminoflow does not open pickled weights (.bin, .pt), which can run code. "
            "If you trust them, load the model in transformers and call save_pretrained.",
        )

    def _check_nothing_is_ignored(self) -> None:
        known = {
            s for n in empty_esm(self.architecture).state_dict() for s in layout.stored_names(n)
        }
        spare = sorted(set(self._readers) - known)
        if extra := [name for name in spare if name.startswith("esm.encoder.")]:
            raise InputError(
                f"holds {extra[0]}, which {CONFIG} has no place for",
                file=self.name,
                fix=_COPY_AGAIN,
            )
        if foreign := [name for name in spare if not name.startswith(("esm.", "lm_head."))]:
            log.warning("%s: using its encoder without its own head (%s)", self.name, foreign[0])

    def _stand_in(self, name: str, empty: Tensor, stored: str) -> Tensor:
        if name == "frequencies":
            return rotary_frequencies(len(empty))
        if name.startswith("contact"):
            return torch.zeros(empty.shape)
        raise InputError(f"lacks the weight {stored}", file=self.name, fix=_COPY_AGAIN)


def save_model(
    folder: Path,
    architecture: Architecture,
    weights: Mapping[str, Tensor],
    training: Mapping[str, Any],
    head: TaskHead | None = None,
) -> None:
    """Write a model folder. `training` records where the weights came from."""
    card = {
        **stamp(FORMAT, FORMAT_VERSION),
        "head": head and {**dataclasses.asdict(head.spec), "pooling": _pooling(head.spec)},
        "training": training,
    }
    texts = {
        CONFIG: _json(layout.to_config(architecture, "language_head.bias" in weights)),
        CARD: _json(card),
        TOKENIZER: _json(layout.to_tokenizer_config(architecture)),
        VOCABULARY: "\n".join(architecture.alphabet.tokens) + "\n",
    }
    tensors = {WEIGHTS: dict(layout.stored_weights(architecture, weights))}
    if head:
        tensors[HEAD] = head.state_dict()
    # Nothing is replaced until everything is written. The config goes first and comes back last,
    # so a mixture of two models never opens.
    with ExitStack() as staged:
        for name, text in texts.items():
            staged.enter_context(atomic.replacing(folder / name)).write_text(text, "utf-8")
        for name, content in tensors.items():
            scratch = staged.enter_context(atomic.replacing(folder / name))
            try:
                save_file({k: v.cpu() for k, v in content.items()}, scratch, {"format": "pt"})
            except SafetensorError as error:
                raise atomic.write_failure(folder / name, error) from error
            atomic.share_like_a_new_file(scratch)
        for name in (CONFIG, HEAD):
            (folder / name).unlink(missing_ok=True)


def _json(content: object) -> str:
    return json.dumps(content, indent=2) + "\n"


def _pooling(spec: HeadSpec) -> str:
    return "residue" if spec.per_residue else "mean"


def _head_spec(stored: Any, path: Path) -> HeadSpec:
    try:
        spec = HeadSpec(
            task=stored["task"],
            targets=tuple(map(str, stored["targets"])),
            classes=tuple(map(str, stored["classes"])),
            label_mean=tuple(map(float, stored["label_mean"])),
            label_scale=tuple(map(float, stored["label_scale"])),
            hidden_width=int(stored["hidden_width"]),
        )
        require_choice("task", spec.task, Task)
        scaled = 0 if spec.classes else len(spec.targets)
        if stored["pooling"] != _pooling(spec):
            raise ValueError(f"pooling {stored['pooling']!r}")
        if not len(spec.label_mean) == len(spec.label_scale) == scaled:
            raise ValueError("label scaling")
    except (KeyError, TypeError, ValueError, InputError) as error:
        raise InputError(f"has a damaged head ({error})", file=path, fix=_COPY_AGAIN) from error
    return spec


def _tensor_readers(path: Path) -> dict[str, Callable[[], Tensor]]:
    try:
        if path.suffix == ".bin":
            mapped = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            return {name: partial(mapped.get, name) for name in mapped}
        file = safe_open(path, "pt")
        return {name: partial(file.get_tensor, name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError, RuntimeError) as error:
        raise InputError(f"cannot be read: {error}", file=path, fix=_COPY_AGAIN) from error
