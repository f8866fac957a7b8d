"""Finds a value or a person in a text, however it is written. Comparing and erasing both use it.

`mentions` is the way in. It reads the table with `columns`, and searches a text with `finding`, `dates`, `phones`,
`name_index` and `mrz`.
"""
