"""pyarrow's S3 file system, with the AWS SDK's retries of passing errors such as a 503 or a reset."""

import time
from typing import Any

from pyarrow import BufferReader
from pyarrow.fs import AwsDefaultS3RetryStrategy, S3FileSystem

_ATTEMPTS = 11  # the doubling waits between them add up to about a minute
_OVERFLOW = "Failed to flush response stream"


class _Retrying(S3FileSystem):
    """Ray Train pickles its file system, and pyarrow's pickle leaves the retry strategy out."""

    def __init__(self, options: dict[str, Any]) -> None:
        # Not the standard strategy, which has a quota of retries that a long sweep uses up.
        super().__init__(**options, retry_strategy=AwsDefaultS3RetryStrategy(_ATTEMPTS))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Retrying, (_options(self),)

    def open_input_stream(self, path: str, compression: str | None = "detect") -> BufferReader:
        """Reads the whole file, to retry the one error that the SDK does not.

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
    """Its constructor's arguments, which pyarrow gives out only for pickling."""
    _, (options,) = S3FileSystem.__reduce__(files)
    return dict(options)


def retrying(files: S3FileSystem) -> S3FileSystem:
    """An address cannot name a retry strategy, so the file system that it gave is made again."""
    return _Retrying(_options(files))
