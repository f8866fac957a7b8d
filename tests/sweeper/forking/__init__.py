"""A fork server, which spares each Ray worker and each `sweeper run` of a test about 12 s of imports.

The server imports torch, Ray and the other libraries once, and nothing of Sweeper's. A Python process that is
started with `forking_env()` asks the server for a fork that runs its program, and then only waits for that fork.
"""

from tests.sweeper.forking.launch import forking_env

__all__ = ["forking_env"]
