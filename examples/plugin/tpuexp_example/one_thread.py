import tpuexp


@tpuexp.register("one_thread")
class OneThread(tpuexp.Trainer):
    """One core of the CPU, to leave the others free."""

    def environment(self) -> dict[str, str]:
        threads = {"TF_NUM_INTRAOP_THREADS": "1", "TF_NUM_INTEROP_THREADS": "1"}
        return {"CUDA_VISIBLE_DEVICES": "-1", **threads}

    def connect(self) -> tpuexp.Hardware:
        import tensorflow as tf

        return tpuexp.Hardware("cpu", "one CPU thread", tf.distribute.get_strategy())
