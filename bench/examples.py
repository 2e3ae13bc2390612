"""Runs a script in examples/, and saves what it prints for each seed in bench/results/examples.json.

python -m bench.examples text_world --seeds 0 1 2
"""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import torch
from scipy import stats

from fastrl.bench.machine import _cpu_name

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "bench/results/examples.json"


def summary(runs):
    """A run's first entry after its seed scores the methods, and the example's own method comes last."""
    metric = list(runs[0])[1]
    *baselines, method = scores = {name: [run[metric][name] for run in runs] for name in runs[0][metric]}
    gains = {}
    for name in baselines:
        differences = [a - b for a, b in zip(scores[method], scores[name], strict=True)]
        margin = stats.t.ppf(0.975, len(runs) - 1) * stats.sem(differences)
        interval = [round(statistics.mean(differences) + side * margin, 3) for side in (-1, 1)]
        gains[name] = interval if len(set(differences)) > 1 else None  # seeds that agree measure no spread
    means = {name: round(statistics.mean(values), 3) for name, values in scores.items()}
    return {"metric": metric, "method": method, "mean": means, "gain, 95% t interval over seeds": gains}


if __name__ == "__main__":
    name, *args = sys.argv[1:]
    runs, script = [], f"examples/{name}.py"
    with subprocess.Popen([sys.executable, ROOT / script, *args], stdout=subprocess.PIPE, text=True) as child:
        for line in child.stdout:
            print(line, end="", flush=True)
            runs.append(json.loads(line))
    if child.returncode:
        sys.exit(child.returncode)
    result = summary(runs) | {
        "command": " ".join(
            ["python", script, *(Path(arg).name if Path(arg).is_file() else arg for arg in args)]
        ),
        "cpu": _cpu_name(),
        "threads": torch.get_num_threads(),
        "core_seconds": round(os.times().children_user + os.times().children_system),
    }
    print(json.dumps(result))
    saved = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    RESULTS.write_text(json.dumps(saved | {name: result | {"runs": runs}}, indent=1) + "\n")
