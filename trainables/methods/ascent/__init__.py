"""Methods that ascend a loss on the forget set."""
