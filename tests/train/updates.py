from fastrl import Learner
from fastrl.algorithms import load_algorithm
from fastrl.train import TrainConfig
from fastrl.train.policy_update import PolicyUpdate, learner_options

OF_THE_LEARNER = {"learning_rate", "weight_decay", "max_grad_norm", "micro_batch_tokens"}


def make_update(model, own=None, teacher=None, **settings):
    """The RL update of `model`, by the algorithm `own` if there is one."""
    config = TrainConfig(**settings, teacher=teacher and "given")
    algorithm = own or load_algorithm(config.algorithm)
    learner = Learner(
        model, **config.model_dump(include=OF_THE_LEARNER), **learner_options(config, algorithm)
    )
    if teacher:
        teacher = Learner(teacher, temperature=config.temperature, trainable=False)
    return PolicyUpdate(learner, config, algorithm, teacher)
