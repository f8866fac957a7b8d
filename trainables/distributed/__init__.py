"""How one trial is spread over several workers."""
