"""Tensors that are computed once and shared between trials: image features and teacher states."""
