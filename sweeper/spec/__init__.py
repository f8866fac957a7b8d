"""The YAML file that describes a sweep: its schema and its search spaces."""
