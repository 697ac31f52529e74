"""As a plugin, so that it reaches a sweep's workers too: a TPU VM in all but its chips.

REHEARSAL holds the options of the stand-in. Each computation is checked as `check --tpu` checks
it, and described on a line of computations.jsonl.
"""

import json
import os
from collections import Counter
from functools import cache
from pathlib import Path

from tpuexp.preflight.offline import OFFLINE
from tpuexp.registry.trainers import attached
from tpuexp.registry.trainers.tpu import Tpu

OPTIONS = json.loads(os.environ["REHEARSAL"])
open_chips = Tpu.connect


def inspect(computation):
    from tpuexp.preflight.rehearsal import compiling

    compiling.check_ops(computation)
    nodes = list(compiling.nodes_on_the_chip(computation))
    ops = Counter(node.op for node in nodes)
    (metadata,) = (node for node in nodes if node.op == "TPUReplicateMetadata")
    facts = {
        "step": compiling.name_of(computation),
        "cores": metadata.attr["num_replicas"].i,
        "writes": ops["AssignVariableOp"],
        "sums": ops["CrossReplicaSum"],
        "inputs": sorted({tensor.dtype.name for tensor in computation.inputs}),
        "kernels": compiling.kernel_list(),
    }
    with Path("computations.jsonl").open("a") as file:
        print(json.dumps(facts), file=file)


@cache
def put_in_the_chips():
    from tpuexp.preflight.rehearsal import chip, compiling

    chip.stand_in(8, inspect, **OPTIONS)
    compiling.kernel_list()  # now, since on a pod ops run elsewhere


def connect(trainer):
    put_in_the_chips()
    return open_chips(trainer)


attached.PCI_DEVICES = Path("pci").absolute()
Tpu.connect = connect
Tpu.environment = lambda trainer: OFFLINE  # or libtpu would look for the chips
