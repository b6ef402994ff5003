"""Flash attention on unpadded texts in Triton, with our own dropout masks and a deterministic backward pass.

A program of a kernel owns one block of one head of one text, and walks along the blocks that its band lets it see. The
backward pass has one kernel that owns queries and one that owns keys, so no two programs add to the same element.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ortsweep.ir.attention import WIDEST_HEAD
from ortsweep.runtime.torch.operators.attention_blocks import Dropout

_UNBOUNDED = 1 << 30  # a side of a band, which can still be added to a position in 32 bits
_VECTOR_BYTES = 16
_TABLE_UNIT = tl.constexpr(_VECTOR_BYTES // 4)
_LOG2_E = tl.constexpr(math.log2(math.e))


class _Tiling(NamedTuple):
    owned: int  # the tokens of a program's own block
    step: int  # the tokens of each block that it walks along
    warps: int
    stages: int


# For the result, the query's gradient, and those of key and value, by the bytes of an element and the largest width.
# Each fits the 99 KB of shared memory of sm_86. Steps are short because the dropout's table passes through there too.
_TILINGS = {
    (2, 64): (_Tiling(128, 32, 8, 3), _Tiling(128, 32, 8, 3), _Tiling(64, 32, 4, 3)),
    (2, 128): (_Tiling(128, 32, 8, 2), _Tiling(64, 32, 4, 3), _Tiling(64, 32, 8, 3)),
    (2, 256): (_Tiling(64, 16, 4, 2), _Tiling(32, 32, 8, 2), _Tiling(32, 16, 8, 2)),
    (4, 64): (_Tiling(64, 16, 4, 2), _Tiling(32, 16, 4, 2), _Tiling(32, 16, 4, 2)),
    (4, 128): (_Tiling(32, 16, 4, 2), _Tiling(16, 32, 8, 2), _Tiling(16, 32, 8, 2)),
    (4, 256): (_Tiling(16, 16, 8, 1), _Tiling(16, 16, 8, 1), _Tiling(16, 16, 8, 1)),
}


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: Tensor,
    longest: int,
    band: tuple[int, int],
    scale: float,
    dropout: Dropout | None,
) -> tuple[Tensor, Tensor]:
    """Returns the result, and each softmax's log-sum-exp as float32 [heads, tokens].

    `query` is [tokens, heads, width], and `key` and `value` are [tokens, groups, width]. `starts` is int32 [texts + 1],
    and no text is longer than `longest`. A query sees `band` keys to its left and right, or all there for -1.
    The elements of `dropout` are int32 [heads, query, key], and texts past its last key use that one.
    """
    _check(query, key, value, starts, longest, dropout)
    return _forward(query, key, value, starts, longest, band, scale, *(dropout or (None, None, 0, 1.0)))


def backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor,
    log_sum: Tensor,
    starts: Tensor,
    longest: int,
    band: tuple[int, int],
    scale: float,
    dropout: Dropout | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of query, key and value, from that of the result and all that `forward` took and gave."""
    _check(query, key, value, starts, longest, dropout)
    if any((each.shape, each.dtype) != (query.shape, query.dtype) for each in (gradient, result)):
        raise ValueError("Attention's result and its gradient need the query's shape and type.")
    tensors = gradient, query, key, value, result, log_sum
    return _backward(*tensors, starts, longest, band, scale, *(dropout or (None, None, 0, 1.0)))


def _check(query: Tensor, key: Tensor, value: Tensor, starts: Tensor, longest: int, dropout: Dropout | None) -> None:
    """The kernels would read other memory where an operator of torch raises an error."""
    tokens, heads, width = query.shape
    if {key.dtype, value.dtype} != {query.dtype} or query.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise ValueError(f"Attention needs one float type of 16 or 32 bits: {query.dtype}, {key.dtype}, {value.dtype}.")
    if key.shape != value.shape or key.shape[::2] != (tokens, width) or heads % key.shape[1] or width > WIDEST_HEAD:
        raise ValueError(
            f"Attention needs equal tokens, one width of at most {WIDEST_HEAD}, and heads in equal groups: "
            f"{list(query.shape)}, {list(key.shape)}, {list(value.shape)}."
        )
    if any(each.dtype != torch.int32 for each in (starts, *(dropout or ())[:2])):
        raise ValueError("Attention needs its texts' starts, and its dropout's elements and keys, in int32.")
    if dropout is not None and (dropout.elements.shape[0] != heads or min(dropout.elements.shape[1:]) < longest):
        raise ValueError(f"Dropout of {list(dropout.elements.shape)} does not cover {heads} heads of {longest} tokens.")


@torch.library.custom_op("ortsweep::attention_forward", mutates_args=())
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: Tensor,
    longest: int,
    band: Sequence[int],
    scale: float,
    elements: Tensor | None,
    keys: Tensor | None,
    threshold: int,
    factor: float,
) -> tuple[Tensor, Tensor]:
    result, log_sum = _new_results(query)
    launch = _Launcher(query, key, value, starts, longest, band, scale, elements, keys, threshold, factor)
    launch(_result_kernel, launch.tilings[0], query.shape[1], result=result, log_sum=log_sum)
    return result, log_sum


def _new_results(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty([query.shape[1], query.shape[0]], dtype=torch.float32)


@torch.library.custom_op("ortsweep::attention_backward", mutates_args=())
def _backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor,
    log_sum: Tensor,
    starts: Tensor,
    longest: int,
    band: Sequence[int],
    scale: float,
    elements: Tensor | None,
    keys: Tensor | None,
    threshold: int,
    factor: float,
) -> tuple[Tensor, Tensor, Tensor]:
    of_query, of_key, of_value = _new_gradients(gradient, query, key)
    launch = _Launcher(query, key, value, starts, longest, band, scale, elements, keys, threshold, factor)
    # The first kernel leaves, for the second, each query's weighted mean of its weights' gradients.
    both = launch.strided("gradient", gradient) | {
        "log_sum": log_sum.contiguous(),
        "means": log_sum.new_empty(log_sum.shape),
    }
    own = launch.strided("result", result) | {"of_query": of_query}
    launch(_query_gradient_kernel, launch.tilings[1], query.shape[1], **both, **own)
    launch(_key_gradients_kernel, launch.tilings[2], key.shape[1], **both, of_key=of_key, of_value=of_value)
    return of_query, of_key, of_value


def _new_gradients(gradient: Tensor, query: Tensor, key: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return query.new_empty(query.shape), key.new_empty(key.shape), key.new_empty(key.shape)


_forward.register_fake(_new_results)
_backward.register_fake(_new_gradients)


class _Launcher:
    """Holds the arguments that all three kernels take."""

    def __init__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        starts: Tensor,
        longest: int,
        band: Sequence[int],
        scale: float,
        elements: Tensor | None,
        keys: Tensor | None,
        threshold: int,
        factor: float,
    ) -> None:
        tokens, heads, width = query.shape
        padded = max(triton.next_power_of_2(width), 16)
        self.texts, self.longest = len(starts) - 1, min(longest, tokens)
        self.tilings = _TILINGS[query.element_size(), max(padded, 64)]
        self.unit = math.gcd(width, _VECTOR_BYTES // query.element_size())
        table, table_head, table_row = None, 0, 0
        if elements is not None:
            table, table_head, table_row = _in_units(elements[:, : self.longest, : self.longest], _TABLE_UNIT.value)
        left, right = (_UNBOUNDED if side < 0 else min(side, _UNBOUNDED) for side in band)
        self.arguments = {
            **self.strided("query", query),
            **self.strided("key", key),
            **self.strided("value", value),
            **{"starts": starts.contiguous(), "tokens": tokens, "left": left, "right": right, "scale": scale},
            **{"table": table, "table_head": table_head, "table_row": table_row},
            **{"keys": None if keys is None else keys.contiguous(), "samples": 0 if keys is None else len(keys)},
            **{"threshold": threshold, "factor": factor},
            **{"HEADS": heads, "GROUPS": key.shape[1], "WIDTH": width, "PADDED": padded, "UNIT": self.unit},
        }

    def strided(self, name: str, tensor: Tensor) -> dict[str, Any]:
        return dict(zip((name, f"{name}_token", f"{name}_head"), _in_units(tensor, self.unit), strict=True))

    def __call__(self, kernel: Any, tiling: _Tiling, heads: int, **own: Any) -> None:
        # The first axis runs fastest. So all texts read a part of the dropout's table while it is in the L2 cache.
        grid = self.texts, triton.cdiv(self.longest, tiling.owned), heads
        sizes = {"OWNED": tiling.owned, "STEP": tiling.step, "num_warps": tiling.warps, "num_stages": tiling.stages}
        with torch.cuda.device_of(self.arguments["query"]):
            kernel[grid](**self.arguments, **own, **sizes)


def _in_units(tensor: Tensor, unit: int) -> tuple[Tensor, int, int]:
    """The tensor, or a copy if its rows do not start at whole units, and its first two strides in those units.

    A kernel multiplies them back. That shows the compiler that it may load vectors, whatever the strides are.
    """
    *outer, last = tensor.stride()
    if last != 1 or tensor.data_ptr() % _VECTOR_BYTES or any(stride % unit for stride in outer):
        *rows, width = tensor.shape
        tensor = tensor.new_empty([*rows, triton.cdiv(width, unit) * unit]).narrow(2, 0, width).copy_(tensor)
    return tensor, tensor.stride(0) // unit, tensor.stride(1) // unit


def _kernel(function: Callable[..., None]) -> Any:
    """Triton would compile anew for an integer that is 1 or a multiple of 16, and for a pointer's alignment."""
    parameters = inspect.signature(function).parameters
    integers = [name for name, each in parameters.items() if isinstance(each.annotation, tl.dtype)]
    return triton.jit(function, do_not_specialize=[*integers, "starts", "keys", "log_sum"])


@triton.jit
def _text(starts: tl.tensor) -> tl.tuple:
    """The first token and the length of this program's text."""
    start = tl.load(starts + tl.program_id(0))
    return start.to(tl.int64), tl.load(starts + tl.program_id(0) + 1) - start


@triton.jit
def _head(
    tensor: tl.tensor, by_token: tl.tensor, by_head: tl.tensor, start: tl.tensor, head: tl.tensor, UNIT: tl.constexpr
) -> tl.tuple:
    """Where one head of a text begins, and the step to its next row."""
    return tensor + (start * by_token + head.to(tl.int64) * by_head) * UNIT, by_token * UNIT


@triton.jit
def _rows(
    head: tl.tuple, first: tl.tensor, length: tl.tensor, COUNT: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr
) -> tl.tuple:
    """The addresses of a block of a head's rows, and which of them exist."""
    base, stride = head
    rows, columns = tl.arange(0, COUNT)[:, None], tl.arange(0, PADDED)[None, :]
    addresses = base + tl.cast(first, tl.int64) * stride + (rows * stride + columns)
    return addresses, (rows < length - first) & (columns < WIDTH)


@triton.jit
def _load(
    head: tl.tuple, first: tl.tensor, length: tl.tensor, COUNT: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    addresses, exist = _rows(head, first, length, COUNT, WIDTH, PADDED)
    return tl.load(addresses, exist, other=0.0)


@triton.jit
def _store(
    tensor: tl.tensor,
    block: tl.tensor,
    start: tl.tensor,
    first: tl.tensor,
    length: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Writes this program's block of a contiguous tensor."""
    head = tensor + (start * HEADS + tl.program_id(2)) * WIDTH, HEADS * WIDTH
    addresses, exist = _rows(head, first, length, block.shape[0], WIDTH, block.shape[1])
    tl.store(addresses, block.to(tensor.dtype.element_ty), exist)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """float32 is split into three products, since one on the tensor cores would keep only 11 of its bits."""
    return tl.dot(a, b, total, input_precision="tf32x3" if a.dtype == tl.float32 else "tf32")


@triton.jit
def _walk(
    first: tl.tensor, length: tl.tensor, before: tl.tensor, after: tl.tensor, OWNED: tl.constexpr, STEP: tl.constexpr
) -> tl.tuple:
    """The range of positions that the band joins to a block."""
    return tl.maximum(first - before, 0) // STEP * STEP, tl.minimum(first + OWNED + after, length)


@triton.jit
def _scores(
    owned: tl.tensor,
    met: tl.tensor,
    first: tl.tensor,
    other: tl.tensor,
    length: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    scale: tl.tensor,
) -> tl.tensor:
    """The scores, to base 2, of the blocks at `first` and `other`. Those outside the band or the text are -inf."""
    scores = _dot(owned, tl.trans(met)) * (scale * _LOG2_E)
    last, last_other = first + owned.shape[0] - 1, other + met.shape[0] - 1
    if (other < last - before) | (last_other > first + after) | (last_other >= length):
        rows, columns = first + tl.arange(0, owned.shape[0])[:, None], other + tl.arange(0, met.shape[0])[None, :]
        is_seen = (columns >= rows - before) & (columns <= tl.minimum(rows + after, length - 1))
        scores = tl.where(is_seen, scores, -float("inf"))
    return scores


@triton.jit
def _dropout_key(keys: tl.tensor, samples: tl.tensor) -> tl.tensor:
    return tl.load(keys + tl.minimum(tl.program_id(0), samples - 1))


@triton.jit
def _kept(
    table: tl.tuple,
    queries: tl.tensor,
    keys: tl.tensor,
    length: tl.tensor,
    dropout_key: tl.tensor,
    threshold: tl.tensor,
) -> tl.tensor:
    """Which weights stay, as in `dropout_mask`."""
    base, stride = table
    # A mask that ends inside a vector would make every load a scalar's. The table's rows are whole vectors.
    exist = (queries < length) & (keys < tl.cdiv(length, _TABLE_UNIT) * _TABLE_UNIT)
    elements = tl.load(base + queries.to(tl.int64) * stride + keys, exist)
    return tl.mul(elements, dropout_key, sanitize_overflow=False) < threshold


# fmt: off
@_kernel
def _result_kernel(
    query: tl.tensor, query_token: tl.int64, query_head: tl.int64,
    key: tl.tensor, key_token: tl.int64, key_head: tl.int64,
    value: tl.tensor, value_token: tl.int64, value_head: tl.int64,
    result: tl.tensor, log_sum: tl.tensor,
    starts: tl.tensor, tokens: tl.int64, left: tl.int32, right: tl.int32, scale: tl.float32,
    table: tl.tensor, table_head: tl.int64, table_row: tl.int64,
    keys: tl.tensor, samples: tl.int32, threshold: tl.int32, factor: tl.float32,
    HEADS: tl.constexpr, GROUPS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, UNIT: tl.constexpr,
    OWNED: tl.constexpr, STEP: tl.constexpr,
) -> None:
    start, length = _text(starts)
    # Under a causal band the last queries have the most work, so they start first.
    first, head = (tl.num_programs(1) - 1 - tl.program_id(1)) * OWNED, tl.program_id(2)
    if first >= length:
        return
    rows, group = first + tl.arange(0, OWNED), head // (HEADS // GROUPS)
    q = _load(_head(query, query_token, query_head, start, head, UNIT), first, length, OWNED, WIDTH, PADDED)
    key_rows = _head(key, key_token, key_head, start, group, UNIT)
    value_rows = _head(value, value_token, value_head, start, group, UNIT)
    if table is not None:
        table_rows, dropout_key = _head(table, table_row, table_head, 0, head, _TABLE_UNIT), _dropout_key(keys, samples)

    # Not -inf, which would give NaN in a row whose window begins after the first block.
    largest = tl.full([OWNED], -3e38, tl.float32)
    total = tl.zeros([OWNED], tl.float32)
    weighted = tl.zeros([OWNED, PADDED], tl.float32)
    begin, end = _walk(first, length, left, right, OWNED, STEP)
    for other in range(begin, end, STEP):
        k = _load(key_rows, other, length, STEP, WIDTH, PADDED)
        scores = _scores(q, k, first, other, length, left, right, scale)
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights, shrinking = tl.exp2(scores - new_largest[:, None]), tl.exp2(largest - new_largest)
        largest, total = new_largest, total * shrinking + tl.sum(weights, 1)
        if table is not None:
            columns = other + tl.arange(0, STEP)
            kept = _kept(table_rows, rows[:, None], columns[None, :], length, dropout_key, threshold)
            weights = tl.where(kept, weights, 0.0)
        v = _load(value_rows, other, length, STEP, WIDTH, PADDED)
        weighted = _dot(weights.to(v.dtype), v, weighted * shrinking[:, None])

    total = tl.where(rows < length, total, 1.0)
    _store(result, weighted * (factor / total)[:, None], start, first, length, HEADS, WIDTH)
    tl.store(log_sum + head.to(tl.int64) * tokens + start + rows, (largest + tl.log2(total)) / _LOG2_E, rows < length)


@_kernel
def _query_gradient_kernel(
    query: tl.tensor, query_token: tl.int64, query_head: tl.int64,
    key: tl.tensor, key_token: tl.int64, key_head: tl.int64,
    value: tl.tensor, value_token: tl.int64, value_head: tl.int64,
    gradient: tl.tensor, gradient_token: tl.int64, gradient_head: tl.int64,
    result: tl.tensor, result_token: tl.int64, result_head: tl.int64,
    log_sum: tl.tensor, means: tl.tensor, of_query: tl.tensor,
    starts: tl.tensor, tokens: tl.int64, left: tl.int32, right: tl.int32, scale: tl.float32,
    table: tl.tensor, table_head: tl.int64, table_row: tl.int64,
    keys: tl.tensor, samples: tl.int32, threshold: tl.int32, factor: tl.float32,
    HEADS: tl.constexpr, GROUPS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, UNIT: tl.constexpr,
    OWNED: tl.constexpr, STEP: tl.constexpr,
) -> None:
    start, length = _text(starts)
    first, head = (tl.num_programs(1) - 1 - tl.program_id(1)) * OWNED, tl.program_id(2)
    if first >= length:
        return
    rows, group = first + tl.arange(0, OWNED), head // (HEADS // GROUPS)
    q = _load(_head(query, query_token, query_head, start, head, UNIT), first, length, OWNED, WIDTH, PADDED)
    g = _load(_head(gradient, gradient_token, gradient_head, start, head, UNIT), first, length, OWNED, WIDTH, PADDED)
    r = _load(_head(result, result_token, result_head, start, head, UNIT), first, length, OWNED, WIDTH, PADDED)
    key_rows = _head(key, key_token, key_head, start, group, UNIT)
    value_rows = _head(value, value_token, value_head, start, group, UNIT)
    if table is not None:
        table_rows, dropout_key = _head(table, table_row, table_head, 0, head, _TABLE_UNIT), _dropout_key(keys, samples)

    places = head.to(tl.int64) * tokens + start + rows
    mean = tl.sum(g.to(tl.float32) * r.to(tl.float32), 1)
    tl.store(means + places, mean, rows < length)
    logarithm = tl.load(log_sum + places, rows < length, other=0.0) * _LOG2_E
    of_q = tl.zeros([OWNED, PADDED], tl.float32)
    begin, end = _walk(first, length, left, right, OWNED, STEP)
    for other in range(begin, end, STEP):
        k = _load(key_rows, other, length, STEP, WIDTH, PADDED)
        weights = tl.exp2(_scores(q, k, first, other, length, left, right, scale) - logarithm[:, None])
        of_weights = _dot(g, tl.trans(_load(value_rows, other, length, STEP, WIDTH, PADDED)))
        if table is not None:
            columns = other + tl.arange(0, STEP)
            kept = _kept(table_rows, rows[:, None], columns[None, :], length, dropout_key, threshold)
            of_weights = tl.where(kept, of_weights * factor, 0.0)
        of_q = _dot((weights * (of_weights - mean[:, None])).to(k.dtype), k, of_q)
    _store(of_query, of_q * scale, start, first, length, HEADS, WIDTH)


@_kernel
def _key_gradients_kernel(
    query: tl.tensor, query_token: tl.int64, query_head: tl.int64,
    key: tl.tensor, key_token: tl.int64, key_head: tl.int64,
    value: tl.tensor, value_token: tl.int64, value_head: tl.int64,
    gradient: tl.tensor, gradient_token: tl.int64, gradient_head: tl.int64,
    log_sum: tl.tensor, means: tl.tensor, of_key: tl.tensor, of_value: tl.tensor,
    starts: tl.tensor, tokens: tl.int64, left: tl.int32, right: tl.int32, scale: tl.float32,
    table: tl.tensor, table_head: tl.int64, table_row: tl.int64,
    keys: tl.tensor, samples: tl.int32, threshold: tl.int32, factor: tl.float32,
    HEADS: tl.constexpr, GROUPS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, UNIT: tl.constexpr,
    OWNED: tl.constexpr, STEP: tl.constexpr,
) -> None:
    """Its blocks of scores have keys for rows, so the band's sides change places."""
    start, length = _text(starts)
    first, group = tl.program_id(1) * OWNED, tl.program_id(2)
    if first >= length:
        return
    rows = first + tl.arange(0, OWNED)
    k = _load(_head(key, key_token, key_head, start, group, UNIT), first, length, OWNED, WIDTH, PADDED)
    v = _load(_head(value, value_token, value_head, start, group, UNIT), first, length, OWNED, WIDTH, PADDED)
    if table is not None:
        dropout_key = _dropout_key(keys, samples)

    of_k = tl.zeros([OWNED, PADDED], tl.float32)
    of_v = tl.zeros([OWNED, PADDED], tl.float32)
    begin, end = _walk(first, length, right, left, OWNED, STEP)
    for member in range(HEADS // GROUPS):
        head = group * (HEADS // GROUPS) + member
        query_rows = _head(query, query_token, query_head, start, head, UNIT)
        gradient_rows = _head(gradient, gradient_token, gradient_head, start, head, UNIT)
        place = head.to(tl.int64) * tokens + start
        for other in range(begin, end, STEP):
            columns = other + tl.arange(0, STEP)
            q = _load(query_rows, other, length, STEP, WIDTH, PADDED)
            g = _load(gradient_rows, other, length, STEP, WIDTH, PADDED)
            logarithm = tl.load(log_sum + place + columns, columns < length, other=0.0) * _LOG2_E
            mean = tl.load(means + place + columns, columns < length, other=0.0)
            weights = tl.exp2(_scores(k, q, first, other, length, right, left, scale) - logarithm[None, :])
            of_weights, left_over = _dot(v, tl.trans(g)), weights
            if table is not None:
                table_rows = _head(table, table_row, table_head, 0, head, _TABLE_UNIT)
                kept = _kept(table_rows, columns[None, :], rows[:, None], length, dropout_key, threshold)
                of_weights, left_over = tl.where(kept, of_weights * factor, 0.0), tl.where(kept, weights, 0.0)
            of_v = _dot(left_over.to(g.dtype), g, of_v)
            of_k = _dot((weights * (of_weights - mean[None, :])).to(q.dtype), q, of_k)
    _store(of_key, of_k * scale, start, first, length, GROUPS, WIDTH)
    _store(of_value, of_v * factor, start, first, length, GROUPS, WIDTH)
# fmt: on
