"""What a build does, beyond the flags that it lists. The defaults are the safe assumptions."""

from typing import Literal

from pydantic import BaseModel


class Capabilities(BaseModel, frozen=True):
    """What a probe has found a build to do."""

    version: Literal[1] = 1
    rolls_back_soundly: bool = False
    """Recurrent state, with drafts and without. See the quirk `exact_match`."""
    repeats_embeddings: bool = False
    restore_clears_checkpoints: bool = False
    files_keep_checkpoints: bool = False
    fit_counts_extras: bool = False
    """The draft's context and the projector."""
    lacks_avx: bool = False
