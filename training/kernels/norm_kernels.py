"""The Triton kernels of `training.kernels.resnet`.

A channels-last tensor is a matrix here, with a row for each pixel, and a program works on tiles of
ROWS x COLUMNS. Sums go through one partial sum for each program, so their order is fixed. They run
from the last tile to the first, since the last that was written is still in the L2 cache.

`stats` has four rows: each channel's mean, inverse deviation, scale and shift.
"""

import triton
import triton.language as tl


@triton.jit
def _place(channels, COLUMNS: tl.constexpr):
    """Returns this program's number among those of the same columns, and those columns."""
    across = channels // COLUMNS
    first = tl.program_id(0) % across * COLUMNS
    return tl.program_id(0) // across, first + tl.arange(0, COLUMNS)


@triton.jit
def _tile(number, pixels, channels, columns, ROWS: tl.constexpr):
    """Returns a tile's rows, its offsets, and which of its rows exist."""
    rows = number * ROWS + tl.arange(0, ROWS)[:, None]
    return rows, rows.to(tl.int64) * channels + columns[None, :], rows < pixels


@triton.jit
def _row(table, number, channels, columns):
    return tl.load(table + number * channels + columns)[None, :].to(tl.float32)


@triton.jit
def _bit_offsets(rows, channels, COLUMNS: tl.constexpr):
    """Returns the places of a tile's bytes, in a mask that has a bit for each value."""
    first = tl.program_id(0) % (channels // COLUMNS) * (COLUMNS // 8)
    return rows.to(tl.int64) * (channels // 8) + first + tl.arange(0, COLUMNS // 8)[None, :]


@triton.jit
def _store_partial_sums(sums, program, channels, columns, first, second):
    tl.store(sums + 2 * program * channels + columns, tl.sum(first, 0))
    tl.store(sums + (2 * program + 1) * channels + columns, tl.sum(second, 0))


@triton.jit
def _total_sums(sums, programs, channels, columns, PROGRAMS: tl.constexpr):
    numbers = tl.arange(0, PROGRAMS)[:, None]
    places = sums + 2 * numbers * channels + columns[None, :]
    first = tl.load(places, numbers < programs, other=0)
    second = tl.load(places + channels, numbers < programs, other=0)
    return tl.sum(first, 0), tl.sum(second, 0)


@triton.jit(do_not_specialize=["pixels", "programs"])
def bn_sums(x, sums, pixels, channels, programs, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Sums the differences from the first pixel, and their squares, which then cannot cancel."""
    program, columns = _place(channels, COLUMNS)
    pivot = _row(x, 0, channels, columns)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    tiles = tl.cdiv(pixels, ROWS)
    for number in range(program, tiles, programs):
        _, offsets, exists = _tile(tiles - 1 - number, pixels, channels, columns, ROWS)
        value = tl.load(x + offsets, exists).to(tl.float32)
        difference = tl.where(exists, value - pivot, 0)
        total += difference
        squares += difference * difference
    _store_partial_sums(sums, program, channels, columns, total, squares)


@triton.jit(do_not_specialize=["pixels", "programs"])
def bn_stats(
    x, sums, stats, weight, bias, running_mean, running_var, batches, momentum, eps,
    pixels, channels, programs, PROGRAMS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    _, columns = _place(channels, COLUMNS)
    total, squares = _total_sums(sums, programs, channels, columns, PROGRAMS)
    offset = total / pixels
    mean = tl.load(x + columns).to(tl.float32) + offset
    variance = tl.abs(squares / pixels - offset * offset)
    inverse = 1 / tl.sqrt(variance + eps)
    scale = inverse * tl.load(weight + columns)
    tl.store(stats + columns, mean)
    tl.store(stats + channels + columns, inverse)
    tl.store(stats + 2 * channels + columns, scale)
    tl.store(stats + 3 * channels + columns, tl.load(bias + columns) - mean * scale)

    kept = 1 - momentum
    unbiased = variance * pixels / (pixels - 1)
    tl.store(running_mean + columns, kept * tl.load(running_mean + columns) + momentum * mean)
    tl.store(running_var + columns, kept * tl.load(running_var + columns) + momentum * unbiased)
    if tl.program_id(0) == 0:
        tl.atomic_add(batches, 1)


@triton.jit(do_not_specialize=["pixels"])
def bn_apply(
    x, stats, residual, y, bits, pixels, channels,
    RELU: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """With a residual, it also keeps which values were positive, since `x` alone cannot tell."""
    number, columns = _place(channels, COLUMNS)
    rows, offsets, exists = _tile(number, pixels, channels, columns, ROWS)
    value = tl.load(x + offsets, exists).to(tl.float32)
    value = value * _row(stats, 2, channels, columns) + _row(stats, 3, channels, columns)
    if residual is not None:
        value += tl.load(residual + offsets, exists).to(tl.float32)
        positive = tl.reshape((value > 0).to(tl.int32), (ROWS, COLUMNS // 8, 8))
        packed = tl.sum(positive << tl.arange(0, 8)[None, None, :], 2)
        tl.store(bits + _bit_offsets(rows, channels, COLUMNS), packed.to(tl.uint8), exists)
    if RELU:
        value = tl.where(value < 0, 0, value)  # unlike `maximum`, it keeps a NaN
    tl.store(y + offsets, value, exists)


@triton.jit(do_not_specialize=["pixels", "height", "width"])
def bn_apply_and_pool(
    x, stats, y, winners, pixels, channels, height, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """Max pooling of 3 x 3, at a stride of 2. `pixels` is the output's, `height` the input's."""
    number, columns = _place(channels, COLUMNS)
    rows, offsets, exists = _tile(number, pixels, channels, columns, ROWS)
    scale = _row(stats, 2, channels, columns)
    shift = _row(stats, 3, channels, columns)
    image, row, column = _coordinates(rows, (height + 1) // 2, (width + 1) // 2)
    best = tl.zeros((ROWS, COLUMNS), tl.float32)  # which is the ReLU
    winner = tl.full((ROWS, COLUMNS), 9, tl.int32)
    for tap in tl.static_range(9):
        down = 2 * row + tap // 3 - 1
        across = 2 * column + tap % 3 - 1
        inside = exists & (down >= 0) & (down < height) & (across >= 0) & (across < width)
        source = ((image * height + down) * width + across).to(tl.int64) * channels
        value = tl.load(x + source + columns[None, :], inside).to(tl.float32) * scale + shift
        wins = inside & ((value > best) | (value != value))
        best = tl.where(wins, value, best)
        winner = tl.where(wins, tap, winner)
    tl.store(y + offsets, best, exists)
    tl.store(winners + offsets, winner.to(tl.uint8), exists)


@triton.jit
def _coordinates(rows, height, width):
    return rows // (height * width), rows // width % height, rows % width


@triton.jit
def _unpooled(dy, other_dy, winners, rows, exists, channels, columns, height, width):
    """Gathers each pixel's gradient from those of the four windows around it that it won."""
    image, row, column = _coordinates(rows, height, width)
    pooled_height = (height + 1) // 2
    pooled_width = (width + 1) // 2
    total = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for window in tl.static_range(4):
        down = row // 2 + window // 2
        across = column // 2 + window % 2
        tap_row = row - 2 * down + 1
        tap_column = column - 2 * across + 1
        inside = exists & (tap_row >= 0) & (tap_column >= 0)
        inside = inside & (down < pooled_height) & (across < pooled_width)
        pixel = (image * pooled_height + down) * pooled_width + across
        offsets = pixel.to(tl.int64) * channels + columns[None, :]
        won = inside & (tl.load(winners + offsets, inside) == 3 * tap_row + tap_column)
        total += tl.where(won, _gradient(dy, other_dy, offsets, inside), 0)
    return total


@triton.jit
def _gradient(dy, other_dy, offsets, exists):
    gradient = tl.load(dy + offsets, exists, other=0).to(tl.float32)
    if other_dy is not None:
        gradient += tl.load(other_dy + offsets, exists, other=0).to(tl.float32)
    return gradient


@triton.jit
def _through_relu(gradient, value, stats, channels, columns):
    output = value * _row(stats, 2, channels, columns) + _row(stats, 3, channels, columns)
    return tl.where(output > 0, gradient, 0)


@triton.jit(do_not_specialize=["pixels", "programs", "height", "width"])
def bn_gradient_sums(
    x, stats, dy, other_dy, bits, winners, dz, sums, pixels, channels, height, width, programs,
    RELU: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Sums the gradient at the batch norm's own output, and its product with the centred input.

    If there is a `dz`, that gradient is stored there.
    """
    program, columns = _place(channels, COLUMNS)
    mean = _row(stats, 0, channels, columns)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    products = tl.zeros((ROWS, COLUMNS), tl.float32)
    tiles = tl.cdiv(pixels, ROWS)
    for number in range(program, tiles, programs):
        rows, offsets, exists = _tile(tiles - 1 - number, pixels, channels, columns, ROWS)
        value = tl.load(x + offsets, exists, other=0).to(tl.float32)
        if winners is not None:
            gradient = _unpooled(
                dy, other_dy, winners, rows, exists, channels, columns, height, width
            )
        else:
            gradient = _gradient(dy, other_dy, offsets, exists)
            if bits is not None:
                packed = tl.load(bits + _bit_offsets(rows, channels, COLUMNS), exists).to(tl.int32)
                positive = packed[:, :, None] >> tl.arange(0, 8)[None, None, :] & 1
                gradient = tl.where(tl.reshape(positive, (ROWS, COLUMNS)) != 0, gradient, 0)
            elif RELU:
                gradient = _through_relu(gradient, value, stats, channels, columns)
        if dz is not None:
            tl.store(dz + offsets, gradient, exists)
        total += gradient
        products += gradient * (value - mean)
    _store_partial_sums(sums, program, channels, columns, total, products)


@triton.jit(do_not_specialize=["programs"])
def bn_parameter_gradients(
    sums, stats, dweight, dbias, channels, programs, PROGRAMS: tl.constexpr, COLUMNS: tl.constexpr
):
    _, columns = _place(channels, COLUMNS)
    total, products = _total_sums(sums, programs, channels, columns, PROGRAMS)
    tl.store(dweight + columns, products * tl.load(stats + channels + columns))
    tl.store(dbias + columns, total)


@triton.jit(do_not_specialize=["pixels"])
def bn_input_gradient(
    x, stats, dy, dweight, dbias, dx, pixels, channels,
    RELU: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    number, columns = _place(channels, COLUMNS)
    _, offsets, exists = _tile(number, pixels, channels, columns, ROWS)
    value = tl.load(x + offsets, exists).to(tl.float32)
    gradient = tl.load(dy + offsets, exists).to(tl.float32)
    if RELU:
        gradient = _through_relu(gradient, value, stats, channels, columns)
    share = 1.0 / pixels
    slope = _row(dweight, 0, channels, columns) * _row(stats, 1, channels, columns) * share
    gradient -= _row(dbias, 0, channels, columns) * share
    gradient -= (value - _row(stats, 0, channels, columns)) * slope
    tl.store(dx + offsets, gradient * _row(stats, 2, channels, columns), exists)
