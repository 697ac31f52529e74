"""What other training programs commonly call our keys."""

import re

_NAMES = {
    "hparams.learning_rate": "lr base_learning_rate base_lr initial_learning_rate init_lr",
    "hparams.batch_size": "train_batch_size global_batch_size batch",
    "hparams.epochs": "num_epochs n_epochs train_epochs",
    "hparams.optimizer": "optimiser",
    "hparams.momentum": "",
    "hparams.weight_decay": "wd",
    "hparams.dropout": "dropout_rate drop_rate dropout_prob",
    "hparams.label_smoothing": "",
    "hparams.clip_norm": "max_grad_norm global_clipnorm",
    "hparams.warmup": "warmup_ratio warmup_fraction",
    "hparams.patience": "",
    "model.width": "hidden_size hidden_dim num_units units num_neurons first_layer_size",
    "model.depth": "num_layers n_layers num_hidden_layers",
    "model.activation": "",
    "model.heads": "num_heads",
}


def bare(name: str) -> str:
    """The same for learning_rate, learning-rate and learningRate."""
    return re.sub(r"[-_ ]", "", name).lower()


_KEYS = {
    bare(name): key
    for key, others in _NAMES.items()
    for name in (key.partition(".")[2], *others.split())
}


def key_for(name: str) -> str | None:
    """Our key for a parameter that has a common name, or is named by our key."""
    return name if name.startswith(("problem.", "model.", "hparams.")) else _KEYS.get(bare(name))
