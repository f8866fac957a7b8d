"""The one training loop, the batches of its steps, and the DeepSpeed engine."""
