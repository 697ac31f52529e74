"""A plugin's feature type that extends a built-in one."""

import pytest

from tpuexp import ConfigError, feature_type, register
from tpuexp.catalog.lookup import INPUT, OUTPUT, entries

from commands import composed, prepared, rows_of, tpuexp
from made_tables import mixed_rows, save_table, stored, table
from samples import images

pytestmark = pytest.mark.usefixtures("scratch_registry")


def extend(role, name, **members):
    return register(f"my_{name}")(type("Mine", (feature_type(role, name),), members))


def test_a_table_is_read_for_a_subclass_as_it_is_for_its_parent():
    def store(self, value):  # This turns `store_all` off.
        return type(self).__base__.store(self, value)

    arguments = table(save_table("t.csv", mixed_rows(60)), "[liked,price,labels,mirror]")
    arguments += ("problem.features.review.encoder=cnn",)  # which is a subclass's default
    plain = prepared(*arguments)
    for role, features in (("input", plain.features.inputs), ("output", plain.features.outputs)):
        for name in {feature.name for feature in features.values()}:
            extend(role, name, store=store, __module__=__name__)
    types = [f"problem.features.{n}.type=my_{f.name}" for n, f in plain.features.all.items()]
    extended = prepared(*arguments, *types)

    assert extended.features.notes == plain.features.notes
    for name, feature in plain.features.all.items():
        config = extended.features.all[name].to_config()
        assert config == feature.to_config() | {"name": f"my_{feature.name}"}
        assert stored(extended.splits["train"], name) == stored(plain.splits["train"], name)


@pytest.mark.slow
def test_a_subclass_of_image_is_taken_by_image_models_and_predicts_new_photos(photos):
    extend("input", "image", __module__=__name__)
    arguments = *images(photos, 8), "problem.features.image.type=my_image"
    assert composed(*arguments).experiment.model.name == "cnn"
    tpuexp(*arguments, "model.width=2", "hparams.epochs=1", "out=run").succeeded()
    tpuexp("predict", "run", photos / "red", "-o", "p.csv").succeeded()
    assert len(rows_of("p.csv")) == len(list((photos / "red").iterdir()))
    tpuexp("evaluate", "run", photos).succeeded()


@pytest.mark.parametrize(
    ("role", "name", "method", "shortcut"),
    [
        ("input", "number", "store", "store_all"),
        ("input", "number", "parse", "parse_raw"),
        ("input", "number", "encode", "encode_all"),
        ("input", "image", "augment", "step_transform"),
        ("output", "category", "activate", "scores_of"),
        ("output", "set", "decode", "decode_in_graph"),
    ],
)
def test_overriding_a_method_turns_off_the_shortcut_that_would_bypass_it(
    role, name, method, shortcut
):
    def code_of(cls):
        return getattr(cls, shortcut).__code__

    def own(self, *arguments): ...

    parent = feature_type(role, name)
    assert code_of(type("Same", (parent,), {})) is code_of(parent)
    assert "catalog" in code_of(type("Overriding", (parent,), {method: own})).co_filename
    assert code_of(type("Both", (parent,), {method: own, shortcut: own})) is own.__code__


def test_a_built_in_type_is_its_own_base_type_and_a_typo_is_refused():
    for kind in (INPUT, OUTPUT):
        bases = {name: cls.base_type for name, cls in entries(kind).items()}
        assert bases.pop("forecast", "timeseries") == "timeseries"
        assert all(base == name for name, base in bases.items())
    with pytest.raises(ConfigError, match="Did you mean number"):
        feature_type("input", "numbr")
