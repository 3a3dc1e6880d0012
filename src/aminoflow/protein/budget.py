"""Fitting training to a device: sharding, CUDA graphs, and a first micro-batch size."""

from contextlib import AbstractContextManager, nullcontext

from aminoflow.models.architecture import Architecture
from aminoflow.models.esm import Esm
from aminoflow.training.devices import Placement
from aminoflow.training.ranks import Ranks
from aminoflow.training.sharding import is_sharded

# fp32 weights, gradients and Adam's two moments, and a bf16 copy for the backward pass.
TRAINED_BYTES_A_WEIGHT = 18
# Past this a micro-batch is no faster on a GPU. A narrower model needs more in proportion, or the
# GPU finishes each kernel before the next is launched.
MOST_TOKENS, AT_WIDTH = 32768, 1280
TOKENS_WITHOUT_CUDA = 4096
MOST_EXCHANGED_LATE = 200_000_000


def needs_sharding(architecture: Architecture, placement: Placement) -> bool:
    memory = placement.memory_bytes
    return memory is not None and TRAINED_BYTES_A_WEIGHT * architecture.matrix_weights > memory / 2


def replaying(esm: Esm, ranks: Ranks) -> AbstractContextManager[None]:
    """CUDA graphs for training, unless they would hold up the exchange of gradients.

    A graph gives all of its gradients at the end, so none can travel during the backward pass.
    """
    much_to_exchange = ranks.size > 1 and esm.architecture.matrix_weights > MOST_EXCHANGED_LATE
    if much_to_exchange or is_sharded(esm.token_table):
        return nullcontext()
    return esm.replaying_training()


def first_micro_batch(esm: Esm, placement: Placement, bytes_a_weight: float) -> int:
    """An estimate. If it is too high, the loop halves it."""
    architecture, memory = esm.architecture, placement.memory_bytes
    if memory is None:
        return TOKENS_WITHOUT_CUDA
    # What a block keeps for the backward pass, in bytes a token and a unit of width.
    kept = 80 if placement.dtype.itemsize == 4 else 44
    layers = architecture.layers
    all_blocks = 6 * layers + 2 * kept if esm.recompute_activations else kept * (layers + 1)
    token_bytes = architecture.width * all_blocks
    free_bytes = 0.85 * memory - bytes_a_weight * architecture.matrix_weights
    most = MOST_TOKENS * max(1, AT_WIDTH // architecture.width)
    return int(min(max(free_bytes / token_bytes, architecture.context_tokens), most))
