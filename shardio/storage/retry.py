"""Retries with exponential backoff and jitter."""

import logging
import random
import time
from collections.abc import Callable, Mapping
from typing import Any

from shardio.errors import MissingFileError, MissingPackageError, StorageError
from shardio.storage.library_errors import get_http_status, is_retryable, is_timeout, to_storage_error
from shardio.storage.store import RequestContext

_INITIAL_BACKOFF_SECONDS = 0.1
_MAX_BACKOFF_SECONDS = 5.0
# If a store has never responded, a mistyped URL is more likely than an outage.
_MAX_RETRY_SECONDS_BEFORE_FIRST_RESPONSE = 15
_HTTP_TOO_MANY_REQUESTS = 429
_ATTEMPTS_BEFORE_WARNING = 5
_SECONDS_BEFORE_WARNING = 30

_logger = logging.getLogger("shardio")
_jitter_rng = random.SystemRandom()


class Retrier:
    """Retries the requests to one bucket or host.

    Args:
        retry_seconds: How long a request is retried. It is always retried at least once.
        storage_options: The store's options. Their secrets are removed from error messages.
    """

    def __init__(self, retry_seconds: float, storage_options: Mapping[str, Any]) -> None:
        self._retry_seconds = retry_seconds
        self._storage_options = storage_options
        self._has_responded = False
        self._has_warned = False

    def run_request[T](
        self, send_request: Callable[[float], T], url: str, timeout: float, context: RequestContext | None = None
    ) -> T:
        """Call `send_request(timeout)` until it succeeds, and return its result.

        Args:
            send_request: Makes one attempt.
            url: The URL for errors and logs, without credentials.
            timeout: The first attempt's timeout in seconds. It doubles after each timeout, since the link may be slow.
            context: Counts the retries, and can cancel them. A request with a context is for a URL from an index,
                which is not mistyped, so all of `retry_seconds` applies even to the first one.

        Raises:
            StorageError: The failure is not retryable, the retry deadline has passed, or `context` is cancelled.
        """
        is_indexed = context is not None
        context = context or RequestContext()
        start_time = time.monotonic()
        backoff_seconds = _INITIAL_BACKOFF_SECONDS
        attempt_count = 0
        while True:
            attempt_count += 1
            try:
                result = send_request(timeout)
                break
            except StorageError, MissingPackageError:
                raise
            except Exception as error:
                storage_error = to_storage_error(error, url, self._storage_options)
                should_retry = is_retryable(error)
                if is_timeout(error):
                    timeout *= 2
                if isinstance(storage_error, MissingFileError) or get_http_status(error) == _HTTP_TOO_MANY_REQUESTS:
                    self._has_responded = True
            # Raise outside the `except` block, so that the library's error and its signed URL are not chained.
            if not should_retry:
                raise storage_error
            elapsed_seconds = time.monotonic() - start_time
            retry_seconds = self._retry_seconds
            if not (self._has_responded or is_indexed):
                retry_seconds = min(retry_seconds, _MAX_RETRY_SECONDS_BEFORE_FIRST_RESPONSE)
            if attempt_count > 1 and elapsed_seconds > retry_seconds:
                summary = f"Failed after {attempt_count} attempts in {elapsed_seconds:.0f} s"
                raise StorageError(f"{storage_error.reason}. {summary}", url=url)
            self._log_retry(storage_error, attempt_count, elapsed_seconds)
            context.increment_count("retries")
            if context.cancelled.wait(_jitter_rng.uniform(0, backoff_seconds)):
                raise storage_error
            backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)
        self._has_responded = True
        self._has_warned = False
        return result

    def _log_retry(self, error: StorageError, attempt_count: int, elapsed_seconds: float) -> None:
        """Log one warning per outage, not per request. Other retries are logged at debug level."""
        level = logging.DEBUG
        is_outage = attempt_count >= _ATTEMPTS_BEFORE_WARNING or elapsed_seconds >= _SECONDS_BEFORE_WARNING
        if is_outage and not self._has_warned:
            self._has_warned = True
            level = logging.WARNING
        _logger.log(level, "%s. Retrying", error)
