"""Remove credentials from URLs, and control characters from text, before either is stored or shown."""

import dataclasses
import os
import re
from collections.abc import Mapping
from typing import Any

_SCHEME_PATTERN = re.compile(r"\s*[a-zA-Z][\w+.:-]*://")
# An unescaped password, such as an AWS secret key, can contain `/`. What follows the colon is then not a port.
_PASSWORD_PATTERN = re.compile(r"[^/?:\[\s]*:(?!\d+(?:[/?]|$))(?:[^/]*|[^@]*)@")
_USER_PATTERN = re.compile(r"[^/?\s]*@")
_SECRET_PARAMETER_PATTERN = re.compile(
    r"[?&;#][\w.-]*(?:sig|token|key|secret|auth|passw|credential|policy|hmac|jwt|expires)[\w.-]*=", re.IGNORECASE
)
_FILE_URL_PATTERN = re.compile(r"[^?]*://[^/?]*/[^?]*\.(?!html?\?|php\?|aspx?\?|jsp\?|cgi\?)\w{1,8}\?\S+\s*$")
_CONTROL_PATTERN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def redact_credentials(url: str) -> str:
    """Return `url` without its password, and without its user name and query if it is an HTTP URL.

    A URL can contain any character, so it extends to the end of the string. If `url` is a library's error message
    that quotes a URL, the text after the query is therefore removed too.
    """
    if "://" not in url:
        return url
    parts = url.split("://")  # fsspec chains URLs, as in `zip://a.wav::https://host/a.zip`.
    for index in range(1, len(parts)):
        is_http = parts[index - 1].lower().endswith(("http", "https"))
        # In other schemes a user name can be a container, as in `abfs://container@account`.
        if match := _PASSWORD_PATTERN.match(parts[index]) or (is_http and _USER_PATTERN.match(parts[index])):
            parts[index] = parts[index][match.end() :]
        path, separator, _ = parts[index].partition("?")
        if separator and (is_http or _SECRET_PARAMETER_PATTERN.search(parts[index])):
            return "://".join([*parts[:index], path])
    return "://".join(parts)


def redact_command(command: str) -> str:
    """Return a shell command that has no URL unchanged, and otherwise only its program and its first URL.

    The other arguments of a download can be credentials, as in `curl -H "Authorization: ..."`.
    """
    if "://" not in command:
        return command
    program = command.split()[0]
    url = re.findall(r"\w*://[^\s'\"]*", redact_credentials(command))[0]
    return url if "://" in program else f"{program} ... {url}"


def redact_fields(value: Any) -> Any:
    """Return a JSON value without the credentials of each string in it that is a URL.

    The query of a web page stays unless it has a parameter such as `token`: `watch?v=1` is the provenance of a sample.
    """
    if isinstance(value, dict):
        return {name: redact_fields(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(redact_fields, value))
    if not isinstance(value, str) or not _SCHEME_PATTERN.match(value):
        return value
    if _SECRET_PARAMETER_PATTERN.search(value) or _FILE_URL_PATTERN.match(value):
        return redact_credentials(value)
    path, separator, query = value.partition("?")
    return redact_credentials(path) + separator + query


def redact_setting(value: Any) -> Any:
    """Return `value` with `redact_credentials` applied to each of its strings and paths."""
    if isinstance(value, Mapping):
        return {name: redact_setting(item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(redact_setting, value))
    if isinstance(value, os.PathLike) and "://" in str(value):
        value = str(value)
    return redact_credentials(value) if isinstance(value, str) else value


def format_redacted_repr(settings: Any) -> str:
    """The `__repr__` of a dataclass whose fields can hold URLs or `storage_options`."""
    values = {field.name: getattr(settings, field.name) for field in dataclasses.fields(settings) if field.repr}
    values.pop("storage_options", None)
    arguments = ", ".join(f"{name}={value!r}" for name, value in redact_setting(values).items())
    return f"{type(settings).__qualname__}({arguments})"


def escape_control_characters(text: str) -> str:
    """Escape the characters with which data could control a terminal, except tabs and line feeds. JSON stays valid."""
    return _CONTROL_PATTERN.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
