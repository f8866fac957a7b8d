"""Methods that steer hidden states."""
