"""The interpreter accepts code that the compiler rejects, and knows nothing of shared memory or registers."""

import ast
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import fastrl

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="triton is not installed")

SHARED_BYTES = 99 * 1024  # sm_86 and sm_89, which run the code generated for sm_80
PRODUCTS = {
    "expert_step._product_kernel",
    "linear_logprobs._split_kernel",
    "linear_logprobs_backward._panel_kernel",
    "matmul._matmul_kernel",
    "experts._product_kernel",
    "experts._gradient_kernel",
    *(
        f"delta_rule._{name}_kernel"
        for name in ("squares", "states", "outputs", "state_gradients", "gradients")
    ),
}
ATTENTION = {
    "paged_attention._attend_kernel",
    "tree_attention._forward_kernel",
    "tree_attention_backward._query_kernel",
    "tree_attention_backward._key_kernel",
}
# These read little, or backwards.
SCALAR_LOADS = {
    "gae._gae_kernel",
    "linear_logprobs._merge_kernel",
    "tree_blocks._summary_kernel",
    "delta_net._forks_kernel",
    "expert_step._gather_kernel",
}
TARGETS = {"sm_80": ("80", "all")} | ({"sm_90": ("90", "usual")} if os.getenv("FASTRL_WHOLE_GRIDS") else {})


@pytest.fixture(scope="module", params=TARGETS.values(), ids=TARGETS)
def variants(request):
    path = os.pathsep.join(filter(None, [str(Path(fastrl.__file__).parents[1]), os.getenv("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("compile_ahead.py"), *request.param],
        env=os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def kernels_in_the_package():
    """Every jitted function that no other function calls as such: it can only be launched."""
    jitted, called = set(), set()
    for file in Path(importlib.util.find_spec("fastrl_triton").origin).parent.glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.FunctionDef) and "jit" in "".join(map(ast.unparse, node.decorator_list)):
                jitted.add((file.stem, node.name))
                called |= {getattr(x, "id", None) or getattr(x, "attr", None) for x in ast.walk(node)}
    return {f"{module}.{name}" for module, name in jitted if name not in called}


def test_every_kernel_compiles(variants):
    assert {v["kernel"] for v in variants if v["usual"]} == kernels_in_the_package()


def test_shared_memory_fits(variants):
    assert [v for v in variants if v["shared"] > SHARED_BYTES] == []


def test_no_atomics(variants):
    assert [v for v in variants if v["atomics"]] == []


def test_usual_shapes_use_vector_loads(variants):
    assert {v["kernel"] for v in variants if v["usual"] and not v["vector_loads"]} <= SCALAR_LOADS


def test_half_precision_uses_tensor_cores_and_float32_does_not(variants):
    assert {v["kernel"] for v in variants if v["usual"] and v["tensor_cores"]} == PRODUCTS | ATTENTION
    assert [v for v in variants if v["case"].endswith(("float32-256", "mixed")) and v["tensor_cores"]] == []


def test_usual_shapes_spill_little(variants):
    # In bytes a thread. The products fill their registers with sums, and spill in the epilogue.
    allowed = dict.fromkeys(PRODUCTS, 768) | dict.fromkeys(ATTENTION, 64)
    allowed["paged_attention._attend_kernel"] = 96  # the tiles that an H100 favours spill 72 on sm_80
    assert [v for v in variants if v["usual"] and v["spilled"] > allowed.get(v["kernel"], 0)] == []
