"""Writes a stack of changes in the forms that plain transformers and PEFT load, without holding the model.

PEFT's `merge_and_unload` needs all the weights in memory, where this holds one shard. Its `add_weighted_adapter`
pads every layer to the sum of all ranks, and cannot express pruned neurons.
"""

from trainables.models.export.adapter import write_adapter
from trainables.models.export.merged import write_merged

__all__ = ["write_adapter", "write_merged"]
