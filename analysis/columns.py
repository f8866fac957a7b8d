"""The columns that every results table has. A method's parameters and a benchmark's metrics stand between them."""

IDENTITY = ["trial", "setting", "status", "data", "model", "method", "scope", "seed"]
SCORES = ["leak", "utility", "val_leak", "val_utility"]
MARKS = ["chosen", "best_of_method", "on_front"]
# Where people are counted. `attacked` and `val_utility_noise` are there only if the choice goes by exposure.
EXPOSURE = (
    "exposed val_exposed exposed_people people_count familiarity attacks attacked val_utility_noise "
    "false_alarm_rate best_attack best_attack_people best_attack_control"
).split()
COST = ["train_seconds", "validation_seconds"]
OUTCOME = ["steps_done", "reason", "flags", "based_on"]
# Pooling a setting's seeds adds `seeds` and these.
SUMMARY = ["label", "leak_low", "leak_high", "utility_low", "utility_high", "exposed_low", "exposed_high"]
# Those of people.parquet.
PEOPLE = "trial data model scope person split exposed by val_exposed secrets rank control_rank seen".split()
# Where a benchmark gives this metric, the floor is a share of it, and not of Vanilla's utility.
FULL_UTILITY = "first_utility"
