"""The columns that every results table has. A method's parameters and a benchmark's metrics stand between them."""

IDENTITY = ["trial", "setting", "status", "data", "model", "method", "scope", "seed"]
SCORES = ["leak", "utility", "val_leak", "val_utility"]
MARKS = ["chosen", "best_of_method", "on_front"]
OUTCOME = ["steps_done", "reason", "flags", "based_on"]
# Pooling a setting's seeds adds `seeds` and these.
SUMMARY = ["label", "leak_low", "leak_high", "utility_low", "utility_high"]
