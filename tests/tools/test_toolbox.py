import asyncio
import contextlib
import functools
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import pydantic
import pytest

from fastrl.envs.tools import Toolbox, ToolResult, by_name, calculator, tool


def forecast(city: str, days: int = 1, unit: Literal["C", "F"] = "C"):
    """Tell the weather.

    Args:
        city: Where, as a name
            in English.
        days: How far ahead.
        unit: The scale.
    """
    return {"city": city, "days": days, "unit": unit}


def test_schema():
    properties = {
        "city": {"type": "string", "description": "Where, as a name in English."},
        "days": {"type": "integer", "default": 1, "description": "How far ahead."},
        "unit": {"type": "string", "enum": ["C", "F"], "default": "C", "description": "The scale."},
    }
    parameters = {"type": "object", "properties": properties, "required": ["city"]}
    described = {"name": "forecast", "description": "Tell the weather.", "parameters": parameters}
    assert Toolbox([forecast]).schemas == [{"type": "function", "function": described}]


@pytest.mark.parametrize("rest", [":param x: A thing.\n:return: y", "Parameters\n---\nx : int\n    A thing."])
def test_other_docstring_styles(rest):
    def f(x: int): ...

    f.__doc__ = f"Do it.\n\n{rest}"
    assert (tool(f).description, tool(f).parameters["properties"]["x"]["description"]) == (
        "Do it.",
        "A thing.",
    )


def test_arguments_are_checked_and_converted(call):
    class Point(pydantic.BaseModel):
        x: int

    def total(json: list[Point], _id: int = 0):
        return sum(point.x for point in json) + _id

    box = Toolbox([forecast, total])
    assert json.loads(call(box, "forecast", city="Oslo", days="2").content) == forecast("Oslo", 2)
    assert call(box, "total", json=[{"x": 1}, {"x": 2}], _id=4) == ToolResult("total", "7", True)
    for arguments, named in [
        ({}, "city: "),
        ({"city": "a", "unit": "K"}, "unit: "),
        ({"town": "a"}, "town: "),
    ]:
        result = call(box, "forecast", **arguments)
        assert not result.ok
        assert named in result.content


def test_methods_and_partials(call):
    class Counter:
        count = 0

        def add(self, by: int):
            self.count += by
            return self.count

    first, second = Toolbox([Counter().add]), Toolbox([Counter().add])
    assert [call(box, "add", by=2).content for box in (first, first, second)] == ["2", "4", "2"]
    box = Toolbox([functools.partial(forecast, unit="F")])
    assert '"F"' in call(box, "forecast", city="a").content
    assert not call(box, "forecast", city="a", unit="C").ok


def test_every_failure_is_an_observation(call):
    def fail(how: str):
        return {"exit": sys.exit, "long": lambda: "\ud800" * 10**6}[how]()

    box = Toolbox([fail, calculator], max_output=100)
    assert call(box, "fail", how="?") == ToolResult("fail", "Error: KeyError: '?'", False)
    assert "SystemExit" in call(box, "fail", how="exit").content
    assert call(box, "fail", how="long").content == "?" * 100 + "\n[cut off]"
    assert "Tools: fail, calculator" in call(box, "other").content
    [result] = box.run('<tool_call>{"name": "calculator", "arguments": {"expr": "2+')
    assert not result.ok
    assert "malformed" in result.content


def test_timeouts(call):
    release, cancelled = threading.Event(), threading.Event()

    def stuck():
        release.wait()

    async def sleeping():
        try:
            await asyncio.sleep(999)
        finally:
            cancelled.set()

    box = Toolbox([stuck, tool(sleeping, timeout=0.5)], timeout=0.05)
    assert call(box, "stuck") == ToolResult("stuck", "Error: timed out after 0.05 s", False)
    assert call(box, "sleeping").content == "Error: timed out after 0.5 s"
    release.set()
    assert cancelled.wait(60)


def test_episodes_wait_side_by_side(call):
    barrier = asyncio.Barrier(50)

    async def meet(n: int):
        await barrier.wait()
        return n

    with ThreadPoolExecutor(50) as pool:
        results = pool.map(lambda n: call(Toolbox([meet], timeout=60), "meet", n=n).content, range(50))
    assert list(results) == [str(n) for n in range(50)]


def test_inline_tools_use_no_thread(call):
    box = Toolbox([calculator, tool(lambda: threading.get_ident(), name="thread", inline=True)])
    assert box.inline
    assert call(box, "thread").content == str(threading.get_ident())
    assert not Toolbox([calculator, forecast]).inline


def test_a_tool_set_is_released_even_if_the_toolbox_is_refused():
    class Shared:
        open = 0

        @contextlib.contextmanager
        def episode(self):
            self.open += 1
            try:
                yield [calculator]
            finally:
                self.open -= 1

    shared = Shared()
    with Toolbox([shared]):
        with pytest.raises(ValueError, match="two tools are named 'calculator'"):
            Toolbox([shared, calculator])
        assert shared.open == 1
    assert shared.open == 0


def test_by_name(tmp_path, call, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (file := tmp_path / "mine.py").write_text("def double(x: int): return 2 * x\nnumber = 3")
    box = Toolbox([*by_name(f"{file}:double"), *by_name("calculator")])
    assert call(box, "double", x=4).content == call(box, "calculator", expression=8).content == "8"
    for spec, message in [
        ("calc", "choose from"),
        ("python:fast", "choose from"),
        (f"{file}:number", "not 3"),
    ]:
        with pytest.raises(ValueError, match=message):
            by_name(spec)
