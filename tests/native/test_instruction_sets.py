"""No wide instruction may run on a CPU that lacks it."""

import platform
import shutil
import sys

import pytest
from native.builds import run

from fastrl.ops.backends import cpu

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 has several builds")

# Without torch, which would take a minute to import under emulation.
DOT_PRODUCT = """
import array, importlib.machinery, sys, types

def tensor(values, *shape):
    data = array.array("f", values)
    return types.SimpleNamespace(data=data, data_ptr=lambda: data.buffer_info()[0], dtype="torch.float32",
                                 shape=shape, stride=lambda: (shape[1], 1))

module = importlib.machinery.ExtensionFileLoader("_cpu", sys.argv[1]).load_module()
for build in module.supported:
    result = tensor([0], 1, 1)
    build.matmul(2, tensor(range(40), 1, 40), tensor([1] * 40, 40, 1), None, result)
    print(build.name, result.data[0])
"""


@pytest.mark.parametrize("level", ["avx2", "avx512"])
def test_a_wide_build_defines_nothing_that_the_linker_could_give_to_another(sanitized_driver, level):
    """These objects are barely optimised, so they hold every inline function that a real build might."""
    objects = sorted((sanitized_driver[-1].parent / level).glob("*.o"))
    listing = run(["nm", "--extern-only", "--defined-only", "--print-file-name", *objects])
    symbols = [line.split()[-2:] for line in listing.splitlines()]
    assert any(kind == "W" for kind, _ in symbols)
    # Mangled, the name of whatever lies in the namespace, or is made from a type of it, holds this.
    own = f"6fastrl{len(level)}{level}"
    assert [name for kind, name in symbols if kind in "TW" and own not in name] == []


@pytest.mark.parametrize(
    ("model", "levels"),
    [("Nehalem", ["baseline"]), ("SandyBridge", ["baseline"]), ("Haswell", ["baseline", "avx2"])],
)
def test_the_module_loads_and_chooses_on_an_older_cpu(model, levels):
    if not shutil.which("qemu-x86_64"):
        pytest.skip("qemu-x86_64 is not installed")
    output = run(
        ["qemu-x86_64", "-cpu", model, sys.executable, "-IS", "-c", DOT_PRODUCT, cpu.native.__file__]
    )
    assert output.splitlines() == [f"{level} {float(sum(range(40)))}" for level in levels]
