"""Installed as `hydra_plugins.tpuexp_sweeper`: Hydra takes a sweeper from that namespace alone."""

from tpuexp.search import sweeper


class OptunaSweeper(sweeper.OptunaSweeper):
    pass
