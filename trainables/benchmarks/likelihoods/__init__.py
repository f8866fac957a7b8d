"""What TOFU, FIUBench and CLEAR share: they score each question by the likelihoods of given answers."""
