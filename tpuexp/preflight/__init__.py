"""The checks of `check --tpu` and `doctor`, which tell whether a run will work before it starts."""
