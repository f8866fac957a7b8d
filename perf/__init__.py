"""Speed benchmarks. They are not tests, and are not installed with the package."""
