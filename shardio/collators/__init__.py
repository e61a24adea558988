"""Values for `collate_fn` that convert a list of samples to the batch format of a model or toolkit.

They require torch and are imported on first use, so that `shardio plan` and `shardio bins` start without it.
"""

from typing import TYPE_CHECKING

from shardio.lazy_imports import create_module_getattr

if TYPE_CHECKING:
    from shardio.collators.causal_lm import CausalLmInputs
    from shardio.collators.espnet import EspnetSamples
    from shardio.collators.hubert import HubertFinetuning, HubertPretraining
    from shardio.collators.speechbrain import SpeechBrainBatch
    from shardio.collators.tokens import PadTokens

__all__ = ["CausalLmInputs", "EspnetSamples", "HubertFinetuning", "HubertPretraining", "PadTokens", "SpeechBrainBatch"]

_LAZY_IMPORTS = {
    "CausalLmInputs": "shardio.collators.causal_lm",
    "EspnetSamples": "shardio.collators.espnet",
    "HubertFinetuning": "shardio.collators.hubert",
    "HubertPretraining": "shardio.collators.hubert",
    "PadTokens": "shardio.collators.tokens",
    "SpeechBrainBatch": "shardio.collators.speechbrain",
}

if not TYPE_CHECKING:  # With a module-level `__getattr__`, a type checker would accept any misspelled name.
    __getattr__ = create_module_getattr(__name__, _LAZY_IMPORTS)


def __dir__() -> list[str]:
    return __all__
