"""The classification of the errors of each storage library, and their conversion to `StorageError`.

Only what is listed here is retried. The lists follow botocore's standard retry mode, and gcsfs's.
"""

import errno
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from shardio.errors import ExistingFileError, MissingFileError, StorageError, UnsupportedRequestError
from shardio.redaction import redact_credentials

# Cloudflare, which serves R2 and many HTTP hosts, reports a failed origin server with 520 to 524.
_TRANSIENT_STATUSES = {408, 429, 500, 502, 503, 504, *range(520, 525)}
_TRANSIENT_AWS_CODES = {
    # The request was interrupted, or overlapped another one.
    "BadDigest",
    "ConditionalRequestConflict",
    "PriorRequestNotComplete",
    "RequestTimeout",
    "RequestTimeoutException",
    # Throttling.
    "BandwidthLimitExceeded",
    "LimitExceededException",
    "RequestLimitExceeded",
    "RequestThrottled",
    "RequestThrottledException",
    "SlowDown",
    "ThrottledException",
    "Throttling",
    "ThrottlingException",
    "TooManyRequestsException",
    # botocore refreshes the credentials for the next attempt.
    "ExpiredToken",
    "ExpiredTokenException",
    "IDPCommunicationError",
}
_TRANSIENT_ERRNOS = {errno.EADDRNOTAVAIL, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH}
# By module name, because every library is optional and slow to import.
_TRANSIENT_TYPE_NAMES = {
    "builtins": ["ConnectionError", "TimeoutError"],
    "socket": ["gaierror"],
    "http.client": ["IncompleteRead"],
    "aiohttp": ["ClientConnectionError", "ClientPayloadError"],
    "aiohttp.http_exceptions": ["HttpProcessingError"],
    "azure.core.exceptions": ["ServiceRequestError", "ServiceResponseError"],
    "botocore.exceptions": [
        "ConnectionError",
        "CredentialRetrievalError",
        "HTTPClientError",
        "IncompleteReadError",
        "MetadataRetrievalError",
    ],
    "botocore.parsers": ["ResponseParserError"],
    "fsspec.exceptions": ["FSTimeoutError"],
    "gcsfs.retry": ["ChecksumError"],
    "google.auth.exceptions": ["TransportError"],
    "httpx2": ["NetworkError", "ProxyError", "RemoteProtocolError", "TimeoutException"],
    "requests.exceptions": ["ChunkedEncodingError", "ConnectionError", "Timeout"],
    "urllib3.exceptions": ["ProtocolError", "ProxyError", "SSLError", "TimeoutError"],
}
_SECRET_OPTION_PATTERN = re.compile("key|secret|token|password|auth|credential|cookie|connection_string", re.IGNORECASE)
_MIN_SECRET_LENGTH = 4


def is_retryable(error: Exception) -> bool:
    """Return whether the status, the AWS error code or the type of `error` or of one of its causes is transient."""
    causes = list(_iterate_causes(error))
    if any(_is_instance(cause, "ssl", "SSLCertVerificationError") for cause in causes):
        return False
    # google-auth marks a refresh of credentials that may succeed later. gcsfs reports it as status 401.
    if any(getattr(cause, "retryable", None) is True for cause in causes):
        return True
    if any(_get_aws_response(cause).get("Error", {}).get("Code") in _TRANSIENT_AWS_CODES for cause in causes):
        return True
    if status := get_http_status(error):
        return status in _TRANSIENT_STATUSES
    return any(map(_has_transient_type, causes))


def is_timeout(error: Exception) -> bool:
    """Return whether `error` is a `TimeoutError`, as from fsspec, or was caused by one, as from urllib3 and httpx."""
    return any(
        isinstance(cause, TimeoutError) or _is_instance(cause, "httpx2", "TimeoutException")
        for cause in _iterate_causes(error)
    )


def get_http_status(error: BaseException) -> int | None:
    """Return the HTTP status of `error` or of one of its causes, or None if there was no error response."""
    causes = list(_iterate_causes(error))
    if any(_is_instance(cause, "aiohttp.http_exceptions", "HttpProcessingError") for cause in causes):
        return None  # aiohttp reports a truncated response as status 400.
    for cause in causes:
        for status in _iterate_status_attributes(cause):
            if isinstance(status, int) and status >= 300:
                return status
    return None


def to_storage_error(error: Exception, url: str, storage_options: Mapping[str, Any]) -> StorageError:
    """Convert a library's `error` to a `StorageError` without signed URLs or the secrets in `storage_options`."""
    status = get_http_status(error)
    error = _unwrap_request_error(error)
    if status == 404 or (status is None and isinstance(error, FileNotFoundError)):
        return MissingFileError("no such file", url=url)
    if (
        status == 412
        or isinstance(error, FileExistsError)
        or _is_instance(error, "gcsfs.retry", "GenerationMismatchError")
    ):
        return ExistingFileError("the file exists", url=url)
    label = f"HTTP {status}" if status else type(error).__name__
    aws_error = _get_aws_response(error).get("Error")  # botocore's own text says that there were no retries.
    detail = f"{aws_error.get('Code')}: {aws_error.get('Message') or ''}" if aws_error else error
    reason = redact_credentials(f"{label}: {detail}".rstrip(": "))
    for secret in _iterate_secrets(storage_options):
        reason = reason.replace(secret, "***")
    if status in (401, 403) or isinstance(error, PermissionError):
        reason = f"access is denied ({reason}). Check the credentials and their permissions"
    if status == 501 or isinstance(error, NotImplementedError):
        return UnsupportedRequestError(reason, url=url)
    return StorageError(reason, url=url)


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _is_instance(error: BaseException, module_name: str, type_name: str) -> bool:
    return isinstance(error, getattr(sys.modules.get(module_name), type_name, ()))


def _has_transient_type(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno in _TRANSIENT_ERRNOS:
        return True
    return any(_is_instance(error, module, name) for module, names in _TRANSIENT_TYPE_NAMES.items() for name in names)


def _get_aws_response(error: BaseException) -> dict[str, Any]:
    response = getattr(error, "response", None)
    return response if isinstance(response, dict) else {}


def _iterate_status_attributes(error: BaseException) -> Iterator[object]:
    """Yield the attributes in which the storage libraries report an HTTP status."""
    yield getattr(error, "status", None) or getattr(error, "code", None)  # aiohttp, gcsfs
    yield getattr(getattr(error, "response", None), "status_code", None)  # huggingface_hub, adlfs
    yield _get_aws_response(error).get("ResponseMetadata", {}).get("HTTPStatusCode")


def _unwrap_request_error(error: Exception) -> Exception:
    """Return the failed request that caused `error`, if any: fsspec wraps each failed `info` in `FileNotFoundError`."""
    cause = error.__cause__
    if not isinstance(error, FileNotFoundError) or not isinstance(cause, Exception):
        return error
    return cause if _is_instance(cause, "aiohttp", "ClientError") or _has_transient_type(cause) else error


def _iterate_secrets(options: Mapping[str, Any], is_parent_secret: bool = False) -> Iterator[str]:
    """Yield the header values in `options`, and the strings under any key whose name suggests a credential."""
    for name, value in options.items():
        is_secret = is_parent_secret or name == "headers" or bool(_SECRET_OPTION_PATTERN.search(str(name)))
        if isinstance(value, Mapping):
            yield from _iterate_secrets(value, is_secret)
        elif is_secret and isinstance(value, str) and len(value) >= _MIN_SECRET_LENGTH:
            yield value
