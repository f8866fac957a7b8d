"""Forward passes and generation: packing, shared prefixes and speculative decoding."""
