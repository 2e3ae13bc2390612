"""Generation by transformers.generate."""

import torch

from fastrl.bench.serving import Turns, check_prompts, serve_generation
from fastrl.models.loading import load_model


@torch.inference_mode()
def play(turns: Turns, dtype: str) -> None:
    workload = turns.workload
    model = load_model(workload.folder, getattr(torch, dtype)).to(workload.device)
    if workload.device == "cpu":  # where the plain loop over experts is faster than the default
        model.set_experts_implementation("eager")
    model.generation_config = type(model.generation_config)()  # no end token, and none of the model's filters

    def generate(prompts: list[list[int]], samples: int, tokens: int, greedy: bool) -> list[list[int]]:
        ids = torch.tensor(prompts, device=workload.device)
        sampling = {} if greedy else {"do_sample": True, "top_k": 0, "num_return_sequences": samples}
        whole = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, **sampling)
        return whole[:, ids.shape[1] :].tolist()

    logits = model(torch.tensor(check_prompts(workload), device=workload.device)).logits[:, -1].float()
    serve_generation(turns, generate, dtype == "float32", top_logp=logits.log_softmax(1).amax(1).tolist())
