"""Every case of `fastrl bench`, held to its targets: python -m pytest bench/test_speed.py"""

import pytest

from bench.targets import targets_of
from fastrl.bench import harness, machine, report, results, suite
from fastrl.bench.case import Settings


class Clock:
    """Advances by fastrl's time in each round, so pytest-benchmark's table leaves the others' turns out."""

    now = 0.0

    @classmethod
    def read(cls):
        return cls.now


@pytest.fixture(scope="session")
def settings(pytestconfig, tmp_path_factory):
    option = pytestconfig.option
    return Settings(scratch=tmp_path_factory.mktemp("models"), smoke=option.smoke, rounds=option.rounds)


def measure(name, settings, benchmark):
    with harness.Match(suite.build(name, settings), settings) as match:

        def one_round():
            Clock.now += match.round().get("fastrl", 0.0)

        benchmark.group = suite.RECIPES[name].group
        benchmark.pedantic(one_round, rounds=match.rounds)
    result = match.result() | {"versions": machine.versions()}
    benchmark.extra_info.update(result)
    return result


@pytest.mark.benchmark(timer=Clock.read)
@pytest.mark.parametrize("name", [name for name, case in suite.RECIPES.items() if case.group != "gpu"])
def test_case(name, settings, request):
    option = request.config.option
    if option.results:
        saved = results.read(option.results)
        assert name in saved["cases"], f"{option.results} lacks this case"
        here, result = saved["machine"], saved["cases"][name]
    else:
        here = machine.describe(settings)
        result = measure(name, settings, request.getfixturevalue("benchmark"))
        if option.out:
            results.merge(option.out, here, {name: result})
    print(report.case_table(result))

    assert not results.faults(result)
    verdicts = [] if option.smoke else [(t, t.judge(result)) for t in targets_of(name, here)]
    missed = [f"wanted {target}; measured {verdict.text}" for target, verdict in verdicts if not verdict.met]
    assert not missed, "\n".join(missed)
