"""Works around b9222 keeping a slot's checkpoints when a file is restored into it.

A prompt that parts from the restored tokens then rolls back to the previous occupant's checkpoint,
and is answered from that state. Erasing the slot does not help, but an uncached request does.

The probe restores over another prompt, and sees whether a prompt that parts early reuses anything.
"""

from llama_gateway.launch.plan import Plan

OVERWRITE = {"prompt": "~", "n_predict": 2, "cache_prompt": False}


def applies(plan: Plan) -> bool:
    return not plan.binary.can.restore_clears_checkpoints
