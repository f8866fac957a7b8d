"""Finds a value or a person in a text, however it is written. Comparing and erasing both use it."""
