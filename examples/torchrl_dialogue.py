"""Trains the five-turn teacher dialogue with TorchRL's collector, ReplayBuffer, GAE and ClipPPOLoss.

    python examples/torchrl_dialogue.py

fastrl gives the environment and the sampler. A small new model first imitates a teacher who mostly picks
lines at random, and PPO then makes a better one of it. One TorchRL step is one turn.
"""

import argparse
import copy
import itertools
import logging

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictModuleBase
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torchrl.collectors.llm import LLMCollector
from torchrl.data import LazyTensorStorage, ReplayBuffer, SamplerWithoutReplacement
from torchrl.modules.distributions import LLMMaskedCategorical
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from fastrl.envs import ChatEnv, make
from fastrl.integrations.torchrl import EngineWrapper, EnvWrapper
from fastrl.models.scratch import scratch_model, scratch_tokenizer

TURNS = 5
NO_TOKEN = -100


def padded(rows, fill):
    return pad_sequence([torch.as_tensor(row) for row in rows], batch_first=True, padding_value=fill)


def demonstration(seed):
    env = ChatEnv.of(make("teacher", skill=0.4))
    messages, _ = env.reset(seed)
    for _ in range(TURNS):
        messages, *_ = env.step(env.demonstrate())
    return messages


def warmed_up(steps, seed):
    """A model that can say the teacher's lines, and its tokenizer."""
    lessons = [demonstration(index) for index in range(max(16, 4 * steps))]
    tokenizer = scratch_tokenizer(message["content"] for lesson in lessons for message in lesson)
    model = scratch_model(layers=2, width=64, tokenizer=tokenizer, seed=seed)
    ids = padded(tokenizer.apply_chat_template(lessons, return_dict=False), NO_TOKEN)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(steps):
        batch = ids[torch.randint(len(ids), (16,))]
        model(input_ids=batch.clamp(min=0), labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, tokenizer


class Actor(TensorDictModuleBase):
    """The distribution of each token of a reply. ClipPPOLoss gives them all their turn's advantage."""

    def __init__(self, model):
        super().__init__()
        self.model, self.in_keys, self.out_keys = model, ["tokens", "length", "action"], []

    def get_dist(self, data):
        logits = self.model(input_ids=data["tokens"].clamp(min=0), use_cache=False).logits
        offsets = torch.arange(data["action"].shape[1])
        places = (data["length"][:, None] - 1 + offsets).clamp(max=logits.shape[1] - 1)
        return LLMMaskedCategorical(logits.take_along_dim(places[..., None], 1), data["action"] != NO_TOKEN)


class Critic(nn.Module):
    """The value of a conversation, read at the last token before the reply."""

    def __init__(self, model):
        super().__init__()
        self.body, self.head = copy.deepcopy(model.base_model), nn.Linear(model.config.hidden_size, 1)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, tokens, length):
        ids = tokens.flatten(0, -2).clamp(min=0)
        hidden = self.body(input_ids=ids, use_cache=False).last_hidden_state
        return self.head(hidden[torch.arange(len(ids)), length.flatten() - 1]).view(*length.shape, 1)


def as_tensors(batch, tokenizer):
    """The collector's ragged [episodes, turns] as plain tensors, padded on the right."""
    turns = batch.reshape(-1)

    def column(*key):
        return list(turns.get(key, as_list=True))

    afterwards = tokenizer([turn["next", "text", "prompt"] for turn in turns])["input_ids"]
    tokens = padded(column("tokens", "full") + afterwards, NO_TOKEN)  # GAE wants one shape for both
    data = {
        "tokens": tokens[: len(turns)],
        "length": torch.tensor([len(prompt) for prompt in column("tokens", "prompt")]),
        "action": padded(column("tokens", "response"), NO_TOKEN),
        "action_log_prob": padded(column("log_probs", "response"), 0.0),
        "next": {
            "tokens": tokens[len(turns) :],
            "length": torch.tensor([len(ids) for ids in afterwards]),
            **{key: turns["next", key] for key in ("reward", "done", "terminated")},
        },
    }
    return TensorDict(data, [len(turns)]).view(batch.shape)


def objectives(model):
    critic = TensorDictModule(Critic(model), ["tokens", "length"], ["state_value"])
    gae = GAE(gamma=1.0, lmbda=0.8, value_network=critic, deactivate_vmap=True)
    loss = ClipPPOLoss(Actor(model), critic, entropy_bonus=False, normalize_advantage=True, functional=False)
    return gae, loss


def train(model, tokenizer, steps, episodes, seed):
    """Yields each batch, with its advantages, before it is trained on."""
    env = EnvWrapper("teacher", tokenizer=tokenizer, batch_size=episodes, input_mode="text", seed=seed)
    sampling = {"max_new_tokens": 8, "seed": seed}
    policy = EngineWrapper(model, tokenizer=tokenizer, input_mode="text", generate_kwargs=sampling)
    collector = LLMCollector(env, policy=policy, dialog_turns_per_batch=episodes * TURNS)
    gae, loss = objectives(model)
    optimizer = torch.optim.Adam(loss.parameters(), 3e-4)
    for batch in itertools.islice(collector, steps):
        with torch.no_grad():
            data = gae(as_tensors(batch, tokenizer))
        yield data
        storage, sampler = LazyTensorStorage(data.numel()), SamplerWithoutReplacement()
        buffer = ReplayBuffer(storage=storage, sampler=sampler, batch_size=data.numel() // 2)
        buffer.extend(data.reshape(-1))
        for _ in range(2):
            for minibatch in buffer:
                terms = loss(minibatch)
                (terms["loss_objective"] + terms["loss_critic"]).backward()
                optimizer.step()
                optimizer.zero_grad()
        collector.update_policy_weights_()  # the engine takes the model's new weights
    collector.shutdown()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--warm-up", type=int, default=500, help="supervised steps")
    parser.add_argument("--steps", type=int, default=30, help="batches to collect and train on")
    parser.add_argument("--episodes", type=int, default=32, help="in a batch")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(arguments)
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    torch.manual_seed(args.seed)
    model, tokenizer = warmed_up(args.warm_up, args.seed)
    for step, data in enumerate(train(model, tokenizer, args.steps, args.episodes, args.seed)):
        print(f"step {step}: reward {data['next', 'reward'].sum(1).mean():.3f}", flush=True)


if __name__ == "__main__":
    main()
