"""vLLM, under any trainer. A server shows its weights if it is started with this module's `WeightReader`."""

from typing import Any

HOW_TO_SHOW = (
    "the vLLM server does not show its weights. Start it with VLLM_SERVER_DEV_MODE=1 and "
    "`--worker-extension-cls rlqual.adapters.vllm.WeightReader`, with rlqual's guest installed there"
)


class WeightReader:
    """vLLM adds this class's methods to each of its workers."""

    def rlqual_weights(self: Any) -> list[dict[str, Any]]:
        from rlqual.adapters.vllm.weights import read_pieces

        return read_pieces(self.model_runner.get_model())
