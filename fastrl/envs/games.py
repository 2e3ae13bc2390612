"""The former home of two judges in `fastrl.demos`. Stored configs and label files name them by it."""

import importlib
import sys

menu = sys.modules[f"{__name__}.menu"] = importlib.import_module("fastrl.demos.menu")
teacher = sys.modules[f"{__name__}.teacher"] = importlib.import_module("fastrl.demos.teacher")
