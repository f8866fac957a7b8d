"""Methods that change only the weights or neurons that matter to the forget set."""
