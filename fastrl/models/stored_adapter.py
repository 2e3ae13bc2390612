"""A peft adapter in a folder or on the hub, which names the model that it adapts."""

import json
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open

from fastrl.models import lora, multimodal


@dataclass(frozen=True)
class StoredAdapter:
    name: str
    base: str
    rank: int  # 0 for a kind that has none
    alpha: float
    shapes: dict[str, list[int]]  # of its tensors
    has_tokenizer: bool

    @classmethod
    def find(cls, name: str | os.PathLike[str]) -> "StoredAdapter | None":
        """Returns None for a whole model."""
        from transformers.utils import find_adapter_config_file, has_file

        name = os.path.expanduser(name)
        if Path(name, "config.json").exists() or not (file := find_adapter_config_file(name)):
            return None
        config = json.loads(Path(file).read_text("utf-8-sig"))
        if not (base := config.get("base_model_name_or_path")):
            raise ValueError(f"it is an adapter whose {lora.CONFIG} has no base_model_name_or_path")
        if Path(base).is_absolute() and not Path(base).is_dir():
            raise ValueError(f"it is an adapter of {base}, which is not a folder: correct its {lora.CONFIG}")
        if find_adapter_config_file(base) and not has_file(base, "config.json"):
            raise ValueError(f"it is an adapter of {base}, which is an adapter too")
        if (task := config.get("task_type")) not in (None, "CAUSAL_LM"):
            raise ValueError(f"it is an adapter for the task {task}, and not CAUSAL_LM")
        with safe_open(_weights(name), "pt") as stored:
            shapes = {key: stored.get_slice(key).get_shape() for key in stored.keys()}  # noqa: SIM118
        sizes = config.get("r", 0), config.get("lora_alpha", 0)
        return cls(name, base, *sizes, shapes, has_file(name, "tokenizer_config.json"))

    def on(self, base: Any) -> Any:
        """Returns a peft model, ready to be trained further. It takes over the base's modules."""
        try:
            import peft
        except ImportError as error:
            raise ImportError("it is an adapter, which needs peft: pip install '.[peft]'") from error

        if any("language_model." in key for key in self.shapes):
            base = multimodal.whole_model(base)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Found missing adapter keys")
            adapted = peft.PeftModel.from_pretrained(base, self.name, is_trainable=True, torch_device="cpu")
        return adapted.eval()


def _weights(name: str) -> str:
    """Never peft's other format, which is a pickle."""
    from transformers.utils import cached_file

    return str(cached_file(name, lora.WEIGHTS) or Path(name, lora.WEIGHTS))
