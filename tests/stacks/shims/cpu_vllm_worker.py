"""Worker extensions for a server on a CPU. Loading either puts the shim in place."""

import cpu_vllm

from rlqual.adapters import vllm

cpu_vllm.receive_over_tcp()


class WeightReader(vllm.WeightReader):
    pass


class Closed:
    pass
