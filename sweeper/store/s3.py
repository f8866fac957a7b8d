"""pyarrow's S3 file system, with the AWS SDK's retries of transient errors such as a 503 or a reset."""

import time
from typing import Any

from pyarrow import BufferReader
from pyarrow.fs import AwsDefaultS3RetryStrategy, S3FileSystem

_ATTEMPTS = 11  # the doubling waits between them add up to about a minute
_OVERFLOW = "Failed to flush response stream"


class _RetryingS3(S3FileSystem):
    """Keeps its retry strategy when Ray Train pickles it, which pyarrow's file system does not."""

    def __init__(self, options: dict[str, Any]) -> None:
        # Not the standard strategy, which has a quota of retries that a long sweep uses up.
        super().__init__(**options, retry_strategy=AwsDefaultS3RetryStrategy(_ATTEMPTS))

    def __reduce__(self) -> tuple[Any, ...]:
        return _RetryingS3, (_options(self),)

    def open_input_stream(self, path: str, compression: str | None = "detect") -> BufferReader:
        """Read the entire file, to retry the one error that the SDK does not.

        pyarrow gives it a buffer of the file's size. A 503's message overflows a small file's, which hides the 503.
        """
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                with super().open_input_stream(path, compression) as stream:
                    return BufferReader(stream.read())
            except OSError as error:
                if _OVERFLOW not in str(error) or attempt == _ATTEMPTS:
                    raise
            time.sleep(0.025 * 2**attempt)


def _options(files: S3FileSystem) -> dict[str, Any]:
    """Return the constructor's arguments, which pyarrow gives out only for pickling."""
    _, (options,) = S3FileSystem.__reduce__(files)
    return dict(options)


def with_retries(files: S3FileSystem) -> S3FileSystem:
    """Rebuild the file system with retries, which an address cannot ask for."""
    return _RetryingS3(_options(files))
