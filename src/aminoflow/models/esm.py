"""The ESM encoder on packed batches, with its masked-language head.

Shape letters: T tokens, D width, R wanted rows, F rotary frequencies.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from aminoflow.models.architecture import Architecture
from aminoflow.models.kernels import operations
from aminoflow.models.kernels.attention import Layout
from aminoflow.models.kernels.compiling import repays_compiling, require_fp8
from aminoflow.models.kernels.operations import Operations
from aminoflow.models.kernels.replay_training import ReplayedTraining
from aminoflow.models.packing import Packed

# Pretraining picks 15% of tokens and turns 80% of those into the mask token.
PRETRAINING_MASK_SHARE = 0.15 * 0.8
INITIAL_STD = 0.02


class Block(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width, epsilon = architecture.width, architecture.norm_epsilon
        self.heads = architecture.heads
        self.attention_norm = nn.LayerNorm(width, eps=epsilon)
        self.qkv: nn.Module = nn.Linear(width, 3 * width)
        self.out: nn.Module = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width, eps=epsilon)
        self.up: nn.Module = nn.Linear(width, architecture.feed_forward)
        self.down: nn.Module = nn.Linear(architecture.feed_forward, width)
        self.dropout = nn.Dropout(architecture.dropout)

    def forward(
        self,
        stream_td: Tensor,
        update_td: Tensor,
        layout: Layout,
        ops: Operations,
        rows: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """Return the residual stream and this block's last update to it, not yet added.

        The next block adds them, in the same pass over memory as its first norm. With `rows`,
        the work after attention is done for those tokens alone.
        """
        dtype = update_td.dtype
        # One name throughout, so that each tensor is freed as soon as the next is made.
        stream_td, x = ops.add_norm(stream_td, update_td, self.attention_norm, dtype)
        x = ops.attend(ops.linear(self.qkv, x).unflatten(1, (3, self.heads, -1)), layout).flatten(1)
        if rows is not None:
            stream_td, x = stream_td.index_select(0, rows), x.index_select(0, rows)
        x = self.dropout(ops.linear(self.out, x))
        stream_td, x = ops.add_norm(stream_td, x, self.mlp_norm, dtype)
        return stream_td, self.dropout(ops.feed_forward(self.up, self.down, x))


class LanguageHead(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.dense = nn.Linear(architecture.width, architecture.width)
        self.norm = nn.LayerNorm(architecture.width, eps=architecture.norm_epsilon)
        self.bias = nn.Parameter(torch.empty(len(architecture.alphabet.tokens)))

    def forward(self, hidden_rd: Tensor, token_table: Tensor) -> Tensor:
        features_rd = self.norm(functional.gelu(self.dense(hidden_rd)))
        return functional.linear(features_rd, token_table, self.bias)


class Esm(nn.Module):
    """Only the blocks' matrix products and attention run in `compute_dtype`.

    The residual sums, the norms and the heads are in fp32: they cost little, and a variant's
    score is a small difference between two large logits.
    """

    frequencies: Tensor | None
    contact_weight: Tensor
    contact_bias: Tensor

    def __init__(self, architecture: Architecture, language_head: bool = True) -> None:
        super().__init__()
        self.architecture = a = architecture
        self.compute_dtype = torch.float32
        self.ops = operations.PORTABLE
        self.traced = False
        self.recompute_activations = False
        self._replayed: ReplayedTraining | None = None
        self.token_table = nn.Parameter(torch.empty(len(a.alphabet.tokens), a.width))
        positions = a.first_position + a.context_tokens
        self.position_table = None if a.rotary else nn.Parameter(torch.empty(positions, a.width))
        self.blocks = nn.ModuleList(Block(a) for _ in range(a.layers))
        self.norm = nn.LayerNorm(a.width, eps=a.norm_epsilon)
        self.language_head = LanguageHead(a) if language_head else None
        # Stored, not derived: the published files hold them rounded to fp16, as they were trained.
        self.register_buffer("frequencies", torch.empty(a.head_width // 2) if a.rotary else None)
        # Unused here. transformers counts its contact head as part of the encoder.
        self.register_buffer("contact_weight", torch.empty(1, a.layers * a.heads))
        self.register_buffer("contact_bias", torch.empty(1))

    def forward(self, batch: Packed) -> Tensor:
        """Logits for every token in the queries' spans."""
        # A compiled block would be compiled again for the rows.
        if self.traced or not 0 < len(batch.rows) < len(batch.tokens) / 2:
            return self.logits(batch.each(self.hidden(batch)))
        return self.logits(self._encoded(batch, batch.rows))

    def logits(self, hidden_rd: Tensor) -> Tensor:
        assert self.language_head is not None
        logits: Tensor = self.language_head(hidden_rd, self.token_table)
        return logits

    def hidden(self, batch: Packed, layer: int | None = None) -> Tensor:
        """[T, D] after `layer` blocks. As in the original, only the last layer is normalised."""
        return self._encoded(batch, None) if layer is None else self._encode(batch, None, layer)

    @contextmanager
    def replaying_training(self) -> Iterator[None]:
        """Run passes that have gradients as CUDA graphs, where the kernels allow it."""
        if self.ops.replayable and not self.recompute_activations:
            self._replayed = ReplayedTraining(
                self._encode, [self, *self.blocks.modules(), self.norm]
            )
        try:
            yield
        finally:
            self._replayed = None

    def _encoded(self, batch: Packed, rows: Tensor | None) -> Tensor:
        if self._replayed and torch.is_grad_enabled():
            return self._replayed(batch, rows)
        return self._encode(batch, rows)

    def _encode(self, batch: Packed, rows: Tensor | None, layer: int | None = None) -> Tensor:
        layout = self._layout(batch)
        stream_td = self.ops.start(self._embed(batch))
        update_td = torch.zeros_like(stream_td, dtype=self.compute_dtype)
        if self.traced and torch.is_grad_enabled():
            # The first block's inputs must look like the others', or it is compiled apart.
            stream_td, update_td = stream_td.requires_grad_(), update_td.requires_grad_()
        blocks = list(self.blocks)[:layer]
        lower = self.compute_dtype != torch.float32
        with torch.autocast(stream_td.device.type, torch.bfloat16, lower, cache_enabled=False):
            for block in blocks:
                if self.traced:
                    _mark_dynamic(stream_td, update_td)
                inputs = (
                    stream_td,
                    update_td,
                    layout,
                    self.ops,
                    rows if block is blocks[-1] else None,
                )
                if self.recompute_activations and torch.is_grad_enabled():
                    stream_td, update_td = checkpoint(block, *inputs, use_reentrant=False)
                else:
                    stream_td, update_td = block(*inputs)
        if len(blocks) < len(self.blocks):
            return self.ops.add(stream_td, update_td)
        return self.ops.add_norm(stream_td, update_td, self.norm, torch.float32)[1]

    def compute_in(
        self, dtype: torch.dtype, device: torch.device, tokens_ahead: float = 0, fp8: bool = False
    ) -> None:
        """Choose the kernels. They are compiled, once for all shapes, if the work will repay it."""
        self.compute_dtype, head_width = dtype, self.architecture.head_width
        if fp8:
            require_fp8(self.architecture, device)
            self.ops = operations.fused(fp8=True)
            return
        compiled = tokens_ahead > 0 and repays_compiling(
            self.architecture, device, dtype, tokens_ahead
        )
        if not operations.has_flash(device, dtype, head_width):
            self.ops = operations.PORTABLE
        elif compiled and operations.has_fused(device, head_width):
            self.ops = operations.fused()
        else:
            self.ops, self.traced = operations.FLASH, compiled
        for block in self.blocks if self.traced else ():
            # That fusion is chosen by the batch's size, so it would recompile for a small batch.
            block.compile(fullgraph=True, options={"triton.mix_order_reduction": False})

    def _embed(self, batch: Packed) -> Tensor:
        architecture = self.architecture
        embedded_td = functional.embedding(batch.tokens, self.token_table)
        if architecture.token_dropout:
            # It applies at inference too, where a window with no mask is scaled by 0.88.
            scale_t = (1 - PRETRAINING_MASK_SHARE) / (1 - batch.mask_share)
            scale_t = scale_t.masked_fill(batch.tokens == architecture.alphabet.mask, 0.0)
            embedded_td = embedded_td * scale_t[:, None]
        if self.position_table is not None:
            rows_t = batch.positions + architecture.first_position
            embedded_td = embedded_td + functional.embedding(rows_t, self.position_table)
        return functional.dropout(embedded_td, architecture.dropout, self.training)

    def _layout(self, batch: Packed) -> Layout:
        cos_tf = sin_tf = None
        if self.frequencies is not None:
            angles_tf = batch.positions[:, None] * self.frequencies
            cos_tf, sin_tf = angles_tf.cos(), angles_tf.sin()
        if self.traced:
            _mark_dynamic(batch.window_offsets, cos_tf, sin_tf)
        return Layout(
            window_offsets=batch.window_offsets,
            window_lengths=batch.window_lengths,
            longest=self.architecture.context_tokens,
            cos_tf=cos_tf,
            sin_tf=sin_tf,
        )


def empty_esm(architecture: Architecture, language_head: bool = True) -> Esm:
    """A model with shapes but no memory, to be filled a tensor at a time."""
    with torch.device("meta"):
        return Esm(architecture, language_head)


def rotary_frequencies(count: int) -> Tensor:
    return 1 / torch.pow(10000.0, torch.arange(count) / count)


def random_weights(architecture: Architecture, seed: int) -> Iterator[tuple[str, Tensor]]:
    """BERT's initialisation. It is drawn on the CPU, so every device and rank gets the same."""
    generator = torch.Generator().manual_seed(seed)
    for name, empty in empty_esm(architecture).state_dict().items():
        if name == "frequencies":
            yield name, rotary_frequencies(len(empty))
        elif name.endswith("norm.weight"):
            yield name, torch.ones(empty.shape)
        elif name.endswith("bias") or name.startswith("contact"):
            yield name, torch.zeros(empty.shape)
        else:
            yield name, torch.empty(empty.shape).normal_(0.0, INITIAL_STD, generator=generator)


def _mark_dynamic(*tensors: Tensor | None) -> None:
    for tensor in tensors:
        if tensor is not None:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
