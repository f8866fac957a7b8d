"""The ways to run a model, from the fastest to the plainest."""

from enum import IntEnum


class RunMode(IntEnum):
    PACKED = 0  # cached image features, packing, shared prefixes and speculative decoding
    CACHED = 1  # cached image features in padded batches
    # The general ways: the processor's own tensors go into the model's own forward and generate.
    TOGETHER = 2
    BY_IMAGE_COUNT = 3  # only rows with equally many images share a batch
    ALONE = 4  # one row at a time

    @property
    def is_general(self) -> bool:
        return self >= RunMode.TOGETHER

    @property
    def description(self) -> str:
        return (
            "with all shortcuts",
            "in padded batches, without packing",
            "the general way, without cached image features",
            "the general way, in batches of rows with equally many images",
            "the general way, one row at a time",
        )[self]
