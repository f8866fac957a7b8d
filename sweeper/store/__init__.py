"""The run folder: its records, its lock, and the file system or object store that holds it."""
