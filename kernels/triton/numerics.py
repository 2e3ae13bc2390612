"""Arithmetic that gives the same results compiled and interpreted."""

import triton
import triton.language as tl

from fastrl_triton import launch

INTERPRETED = tl.constexpr(launch.INTERPRETED)
INF = tl.constexpr(float("inf"))
LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
# Running maxima start here, not at -inf, so that a stretch of -inf never computes -inf - -inf.
LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def narrow(x, dtype: tl.constexpr):
    """float32 to `dtype`, rounding to nearest even. The interpreter's own cast to bfloat16 truncates."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.int32, bitcast=True)
        rounded = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        result = rounded.to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        result = x.to(dtype)
    return result


@triton.jit
def dot(a, b, acc=None, TF32: tl.constexpr = False):
    """a @ b + acc in float32. Only operands of one half dtype use tensor cores, unless TF32 is set."""
    if INTERPRETED or a.dtype != b.dtype:  # the interpreter cannot multiply bfloat16
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, acc, input_precision="tf32" if TF32 else "ieee")


@triton.jit
def clamp(x, low, high):
    """Keeps NaN, as torch does."""
    return tl.where(x < low, low, tl.where(x > high, high, x))


@triton.jit
def expm1(x):
    """exp(x) - 1. Near 0, where the subtraction cancels, seven Taylor terms reach float32's precision."""
    series = x + x * x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720 + x * (1 / 5040))))))
    return tl.where(tl.abs(x) < 0.35, series, tl.exp(x) - 1)


@triton.jit
def tanh(x):
    decay = expm1(-2 * tl.abs(x))
    return tl.where(x < 0, decay, -decay) / (decay + 2)


@triton.jit
def load_actions(values, inside, acts):
    """Zeros where `acts` is false. As the load's own mask, it would rule out vector loads."""
    return tl.where(acts, tl.load(values, inside), 0.0)


@triton.jit
def load_flags(flags, at, inside, ABSENT: tl.constexpr):
    """Which of the places `at` are inside and set. Without `flags`, all are ABSENT."""
    return inside & ABSENT if flags is None else tl.load(flags + at, inside, other=0) != 0
