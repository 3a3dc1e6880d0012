"""Triton kernels for attention within packed windows, with the rotary embedding folded in.

Scores are kept in base 2. The backward pass has one kernel for the queries and one for the keys
and values: that repeats two products, but needs no atomics and so gives the same bits every time.

H is the number of heads, D their width, and P the next power of two. A program owns a tile of one
head's tokens, and meets the window's other tokens STEP at a time.
"""

import triton.language as tl

from aminoflow.models.kernels import attention
from aminoflow.models.kernels.fused.jit import from_the_end, jit

TILE = tl.constexpr(attention.TILE_TOKENS)
LOG2_E = tl.constexpr(1.4426950408889634)
# bf16 has fp32's range, so softmax needs no shift while a row's weights sum to within these.
# Published models' scores reach about 50.
LEAST_SUM, GREATEST_SUM = tl.constexpr(2.0**-90), tl.constexpr(2.0**90)


@jit
def _place(offsets: tl.tensor, tile_windows: tl.tensor, H: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's tile and head, its window's first token and length, and its row figures.

    The figures kept for each row start on a multiple of TILE, so that they load unmasked.
    """
    slot, head = tl.program_id(0) // H, tl.program_id(0) % H
    window = tl.load(tile_windows + slot)
    first = tl.load(offsets + window)
    length = tl.load(offsets + window + 1) - first
    first_slot = first // TILE + window
    figures = (first_slot.to(tl.int64) * H + head * tl.cdiv(length, TILE)) * TILE
    return slot - first_slot, head, first.to(tl.int64), length, figures


@jit
def _columns(head: tl.tensor, D: tl.constexpr, P: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A head's columns, and which are real. Each half is padded, so that rotary pairs line up."""
    index = tl.arange(0, P)[None, :]
    if P == D:
        columns, real = head * D + index, tl.full((1, P), True, tl.int1)
    else:
        within = index % (P // 2)
        columns, real = head * D + index // (P // 2) * (D // 2) + within, within < D // 2
    return columns, real


@jit
def _angles(
    cos: tl.tensor,
    sin: tl.tensor,
    rows: tl.tensor,
    valid: tl.tensor,
    D: tl.constexpr,
    P: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    half = tl.arange(0, P // 2)[None, :]
    at, inside = rows[:, None] * (D // 2) + half, valid[:, None] & (half < D // 2)
    return tl.load(cos + at, inside, 0.0), tl.load(sin + at, inside, 0.0), inside


@jit
def _turned(x: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tl.tensor:
    """Rotate each row's halves. Negated sines turn a gradient back."""
    low, high = tl.split(tl.permute(tl.reshape(x, (TILE, 2, cos.shape[1])), (0, 2, 1)))
    joined = tl.join(low * cos - high * sin, high * cos + low * sin)
    return tl.reshape(tl.permute(joined, (0, 2, 1)), x.shape)


@jit
def rotate_keys(
    qkv: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    tokens: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    P: tl.constexpr,
) -> None:
    program = from_the_end()
    rows = (program // H).to(tl.int64) * TILE + tl.arange(0, TILE)
    c, s, inside = _angles(cos, sin, rows, rows < tokens, D, P)
    keys = qkv + rows[:, None] * (3 * H * D) + (H + program % H) * D + tl.arange(0, P // 2)[None, :]
    low, high = tl.load(keys, inside), tl.load(keys + D // 2, inside)
    tl.store(keys, low * c - high * s, inside)
    tl.store(keys + D // 2, high * c + low * s, inside)


@jit
def _scores(
    q: tl.tensor, k: tl.tensor, start: tl.tensor, length: tl.tensor, STEP: tl.constexpr
) -> tl.tensor:
    scores = tl.dot(q, tl.trans(k))
    if start + STEP > length:
        scores = tl.where((start + tl.arange(0, STEP) < length)[None, :], scores, float("-inf"))
    return scores


@jit
def _weigh(
    q: tl.tensor,
    k_at: tl.tensor,
    real: tl.tensor,
    length: tl.tensor,
    shift: tl.tensor,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Each query's weighted sum of the values, and the sum of its weights."""
    total, weight = tl.zeros(q.shape, tl.float32), tl.zeros((TILE,), tl.float32)
    for start in range(0, length, STEP):
        inside = (start + tl.arange(0, STEP) < length)[:, None] & real
        k = tl.load(k_at + start * (3 * WIDTH), inside, 0.0)
        v = tl.load(k_at + start * (3 * WIDTH) + WIDTH, inside, 0.0)
        scores = _scores(q, k, start, length, STEP)
        if shift is not None:
            scores -= shift[:, None]
        p = tl.exp2(scores)
        weight += tl.sum(p, 1)
        total = tl.dot(p.to(v.dtype), v, total)
    return total, weight


@jit
def forward(
    qkv: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    offsets: tl.tensor,
    tile_windows: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    gain: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    P: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """With `log_sums`, it also leaves the queries rotated and scaled, for the backward pass."""
    tile, head, first, length, figures = _place(offsets, tile_windows, H)
    if tile * TILE >= length:
        return
    rows, n = tile * TILE + tl.arange(0, TILE), tl.arange(0, STEP)
    columns, real = _columns(head, D, P)
    ours = (rows < length)[:, None] & real
    qkv += first * (3 * H * D)
    q_at = qkv + (rows[:, None] * (3 * H * D) + columns)
    q = tl.load(q_at, ours, 0.0)
    if cos is not None:
        c, s, _ = _angles(cos + first * (D // 2), sin + first * (D // 2), rows, rows < length, D, P)
        q = _turned(q, c, s)
    q = (q.to(tl.float32) * (LOG2_E * D**-0.5)).to(qkv.dtype.element_ty)
    if log_sums is not None:
        tl.store(q_at, q, ours)

    k_at = qkv + H * D + (n[:, None] * (3 * H * D) + columns)
    total, weight = _weigh(q, k_at, real, length, None, H * D, STEP)
    peak = tl.zeros((TILE,), tl.float32)
    if tl.max(((weight < LEAST_SUM) | (weight > GREATEST_SUM)).to(tl.int32)) > 0:
        peak -= float("inf")
        for start in tl.range(0, length, STEP, num_stages=1):
            k = tl.load(k_at + start * (3 * H * D), (start + n < length)[:, None] & real, 0.0)
            peak = tl.maximum(peak, tl.max(_scores(q, k, start, length, STEP), 1))
        total, weight = _weigh(q, k_at, real, length, peak, H * D, STEP)

    out += first * (H * D)
    tl.store(out + (rows[:, None] * (H * D) + columns), total * (gain / weight)[:, None], ours)
    if log_sums is not None:
        tl.store(log_sums + figures + rows, peak + tl.log2(weight))


@jit
def query_gradient(
    qkv: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    offsets: tl.tensor,
    tile_windows: tl.tensor,
    out: tl.tensor,
    d_out: tl.tensor,
    log_sums: tl.tensor,
    deltas: tl.tensor,
    d_qkv: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    P: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Also writes `deltas`, each row's output times its gradient, for `key_value_gradient`."""
    tile, head, first, length, figures = _place(offsets, tile_windows, H)
    if tile * TILE >= length:
        return
    rows, n = tile * TILE + tl.arange(0, TILE), tl.arange(0, STEP)
    columns, real = _columns(head, D, P)
    ours = (rows < length)[:, None] & real
    at, out_at = rows[:, None] * (3 * H * D) + columns, rows[:, None] * (H * D) + columns
    qkv += first * (3 * H * D)
    q = tl.load(qkv + at, ours, 0.0)
    d_o = tl.load(d_out + first * (H * D) + out_at, ours, 0.0)
    o = tl.load(out + first * (H * D) + out_at, ours, 0.0)
    delta = tl.sum(o.to(tl.float32) * d_o.to(tl.float32), 1)
    tl.store(deltas + figures + rows, delta)
    log_sum = tl.load(log_sums + figures + rows)

    k_at = qkv + H * D + (n[:, None] * (3 * H * D) + columns)
    d_q = tl.zeros((TILE, P), tl.float32)
    for start in range(0, length, STEP):
        inside = (start + n < length)[:, None] & real
        k = tl.load(k_at + start * (3 * H * D), inside, 0.0)
        v = tl.load(k_at + start * (3 * H * D) + H * D, inside, 0.0)
        # Keys past the end are zero and so add nothing, provided that their weight stays finite.
        p = tl.exp2(tl.minimum(tl.dot(q, tl.trans(k)) - log_sum[:, None], 0.0))
        d_scores = p * (tl.dot(d_o, tl.trans(v)) - delta[:, None])
        d_q = tl.dot(d_scores.to(k.dtype), k, d_q)

    d_q *= D**-0.5
    if cos is not None:
        c, s, _ = _angles(cos + first * (D // 2), sin + first * (D // 2), rows, rows < length, D, P)
        d_q = _turned(d_q, c, -s)
    tl.store(d_qkv + first * (3 * H * D) + at, d_q, ours)


@jit
def key_value_gradient(
    qkv: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    offsets: tl.tensor,
    tile_windows: tl.tensor,
    d_out: tl.tensor,
    log_sums: tl.tensor,
    deltas: tl.tensor,
    d_qkv: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    P: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    tile, head, first, length, figures = _place(offsets, tile_windows, H)
    if tile * TILE >= length:
        return
    rows, m = tile * TILE + tl.arange(0, TILE), tl.arange(0, STEP)
    columns, real = _columns(head, D, P)
    ours = (rows < length)[:, None] & real
    at = rows[:, None] * (3 * H * D) + columns
    qkv += first * (3 * H * D)
    k, v = tl.load(qkv + H * D + at, ours, 0.0), tl.load(qkv + 2 * H * D + at, ours, 0.0)

    q_at = qkv + (m[:, None] * (3 * H * D) + columns)
    d_o_at = d_out + first * (H * D) + (m[:, None] * (H * D) + columns)
    d_k, d_v = tl.zeros((TILE, P), tl.float32), tl.zeros((TILE, P), tl.float32)
    for start in range(0, length, STEP):
        inside = (start + m < length)[:, None] & real
        q = tl.load(q_at + start * (3 * H * D), inside, 0.0)
        d_o = tl.load(d_o_at + start * (H * D), inside, 0.0)
        # Queries past the end are zero, and so are their gradients, so they add nothing.
        log_sum = tl.load(log_sums + figures + start + m)
        delta = tl.load(deltas + figures + start + m)
        p = tl.exp2(tl.dot(k, tl.trans(q)) - log_sum[None, :])
        d_scores = p * (tl.dot(v, tl.trans(d_o)) - delta[None, :])
        d_v = tl.dot(p.to(d_o.dtype), d_o, d_v)
        d_k = tl.dot(d_scores.to(q.dtype), q, d_k)

    d_k *= 1 / LOG2_E
    if cos is not None:
        c, s, _ = _angles(cos + first * (D // 2), sin + first * (D // 2), rows, rows < length, D, P)
        d_k = _turned(d_k, c, -s)
    d_qkv += first * (3 * H * D)
    tl.store(d_qkv + H * D + at, d_k, ours)
    tl.store(d_qkv + 2 * H * D + at, d_v, ours)
