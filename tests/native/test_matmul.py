import itertools
import random

import pytest
import torch
from oracles import DTYPES, assert_close

from fastrl.ops.backends import cpu


def inside_nan(matrix, step=1):
    """The same matrix, as every `step`-th column of a window in a larger one that is full of NaN."""
    rows, columns = matrix.shape
    frame = matrix.new_full((rows + 2, step * columns + 3), torch.nan)
    return frame[1:-1, 1:-2:step].copy_(matrix)


LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.T.contiguous().T,
    "window": inside_nan,
    "transposed window": lambda x: inside_nan(x.T).T,
    "no unit stride": lambda x: inside_nan(x, 2),
    "one row": lambda x: x[:1].expand_as(x),
    "one column": lambda x: x[:, :1].expand_as(x),
}
ADDENDS = {
    "none": lambda c: None,
    "apart": lambda c: inside_nan(torch.randn(c.shape)),
    "one row": lambda c: torch.randn(c.shape[1]).expand_as(c),
    "the result itself": lambda c: c.normal_(),
}


def check(kernels, a, b, addend="none", threads=1):
    frame = torch.full((len(a) + 2, b.shape[1] + 2), torch.nan)
    c = frame[1:-1, 1:-1]
    added = ADDENDS[addend](c)
    expected = a.double() @ b.double() + (0 if added is None else added.double())
    kernels.matmul(threads, a, b, added, c)
    case = f"{list(a.shape)} by {list(b.shape)}, {a.dtype} {a.stride()} by {b.dtype} {b.stride()}"
    assert_close(c, expected, ulps=16, what=f"{case}, addend {addend}, {threads} threads")
    assert frame.isnan().sum() == frame.numel() - c.numel(), f"{case}: wrote outside the result"
    return c


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_layout_and_dtype_of_each_side(any_build, dtype):
    addends = itertools.cycle(ADDENDS)
    for other, first, second in itertools.product(DTYPES, LAYOUTS.values(), LAYOUTS.values()):
        a, b = torch.randn(19, 21).to(dtype), torch.randn(21, 53).to(other)
        check(any_build, first(a), second(b), next(addends))


def around(*sizes):
    return sorted({size + offset for size in sizes for offset in (-1, 0, 1)})


@pytest.mark.parametrize("axis", ["rows", "depth", "columns"])
def test_sizes_around_vectors_tiles_and_blocks(any_build, axis):
    rng, layouts = random.Random(0), list(LAYOUTS.values())
    for size in around(1, 4, 8, 12, 16, 24, 48, 96, 192, 384, 768):
        for addend in ADDENDS:
            rows, depth, columns = ({"rows": 9, "depth": 17, "columns": 50} | {axis: size}).values()
            a, b = (
                rng.choice(layouts)(torch.randn(shape).to(rng.choice(DTYPES)))
                for shape in ((rows, depth), (depth, columns))
            )
            check(any_build, a, b, addend)


@pytest.mark.parametrize("shape", [(70, 390, 101), (3, 700, 400), (200, 300, 5)], ids=str)
def test_the_number_of_threads_changes_no_bit(any_build, shape):
    rows, depth, columns = shape
    a, b = torch.randn(depth, rows).T, torch.randn(depth, columns)
    results = []
    for threads in (1, 2, 3, 4, 6, 7):
        torch.manual_seed(1)
        results.append(check(any_build, a, b, "the result itself", threads))
    assert all(torch.equal(result, results[0]) for result in results)


def test_a_nan_stays_in_its_row_or_column(any_build):
    a, b, c = torch.randn(11, 5), torch.randn(5, 13), torch.empty(11, 13)
    a[10, 4] = b[0, 12] = torch.nan
    cpu.matmul(a, b, None, c)
    assert_close(c, a.double() @ b.double())
