import re
import shutil

import pytest

from commands import in_a_process, tpuexp, write

PLUGIN = """
import tpuexp

@tpuexp.register("{name}")
class Mine(tpuexp.Model):
    '''My own model.'''

    accepts = {accepts}
    units: int = 8

    def build(self, graph):
        import keras
        return keras.layers.Dense(self.units)(graph.encoded())
"""


@pytest.mark.slow
@pytest.mark.forks
def test_a_plugin_is_listed_and_validated_and_a_run_names_it_when_it_is_gone():
    write("plugins/mine.py", PLUGIN.format(name="mine", accepts=None))
    listed = in_a_process("list", "model").succeeded().out
    assert "from plugins/mine.py" in listed and "My own model." in listed
    in_a_process("model=mine", "model.unit=3").refused("Did you mean model.units?")
    in_a_process("model=mine", "hparams.epochs=1", "out=run").succeeded()
    shutil.rmtree("plugins")
    in_a_process("evaluate", "run").refused("needs the model mine, from plugins/mine.py")


def test_a_model_that_does_not_take_the_inputs_is_refused_with_those_that_do():
    write("plugins/mine.py", PLUGIN.format(name="mine", accepts=("text",)))
    in_a_process("model=mine").refused("mine does not take", "image", "cnn")


def test_a_name_clash_names_both_owners():
    write("plugins/mine.py", PLUGIN.format(name="cnn", accepts=None))
    in_a_process("list").refused("built in", "plugins/mine.py")


def test_a_plugin_brings_yaml_which_may_not_take_anothers_name():
    write("plugins/mine/__init__.py", PLUGIN.format(name="mine", accepts=None))
    write("plugins/mine/conf/hparams/brief.yaml", "epochs: 77")
    assert "epochs: 77" in in_a_process("hparams=brief", "--cfg", "job").succeeded().out
    write("plugins/mine/conf/hparams/tabular.yaml", "epochs: 1")
    in_a_process("list").refused("hparams/tabular", "built in", "plugins/mine")


def test_a_broken_plugin_is_named_with_its_own_error():
    write("plugins/mine.py", "\nimport no_such_package\n")
    in_a_process("list").refused("plugins/mine.py, line 2", "no_such_package")


def test_list_shows_every_kind_that_a_plugin_can_extend():
    import tpuexp as library

    exported = (getattr(library, name) for name in library.__all__)
    kinds = {cls.kind for cls in exported if hasattr(cls, "_listed_kinds")}
    listed = tpuexp("list").succeeded().out
    assert kinds | {"learner"} <= set(re.findall(r"^(\w+) +origin$", listed, re.MULTILINE))
    assert "mlp" not in tpuexp("list", "learners").succeeded().out
