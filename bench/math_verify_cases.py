"""Grades the cases in Math-Verify's tests with the math reward, and prints those where the two differ.

python bench/math_verify_cases.py CHECKOUT_OF_MATH_VERIFY
"""

import ast
import sys
from pathlib import Path

from fastrl.rewards import math_reward


def cases(checkout):
    for file in sorted(Path(checkout, "tests").glob("test_*.py")):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "parametrize":
                names = [name.strip() for name in ast.literal_eval(node.args[0]).split(",")]
                for row in node.args[1].elts if "gold" in names else ():
                    cells = dict(zip(names, row.elts, strict=True))
                    if all(isinstance(cell, ast.Constant) for cell in cells.values()):
                        yield {name: cell.value for name, cell in cells.items()}


if __name__ == "__main__":
    found, same = list(cases(sys.argv[1])), 0
    for case in found:
        gold, reply = case.pop("gold"), case.pop("pred")
        if math_reward([reply], [gold]) == [case.get("expected", case.get("result"))]:
            same += 1
        else:
            print(f"gold {gold[-60:]!r}, reply {reply[-60:]!r}, {case}")
    print(f"{same} of {len(found)} as expected")
