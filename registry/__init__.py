"""The built-in entries, written as a plugin would be; installed as `tpuexp.registry`.

Every command imports this, so heavy libraries are imported where they are used.
"""

from importlib import import_module

_MODULES = {
    "features.audio": "audio",
    "features.image": "image",
    "features.scalar": "binary category date number vector",
    "features.sequence": "forecast label_set tagging text timeseries",
    "metrics": "classes forecasts numbers tags tokens",
    "models": "auto backbones cnn dense forecaster hub realmlp tabm tagger transformers",
    "models.trees": "boosted_trees",
    "problems": "class_folders digits flowers forecast table tfds tfrecord",
    "trainers": "cluster local on_jax tpu",
}

for _package, _names in _MODULES.items():
    for _name in _names.split():
        import_module(f".{_package}.{_name}", __name__)
for _name in ("losses", "optimizers", "probes"):
    import_module(f".{_name}", __name__)
