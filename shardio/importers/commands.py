"""The shell commands in Kaldi and Lhotse manifests. They run only if `ImportOptions.allow_commands` is set."""

import io
import shutil
import signal
import subprocess
import tempfile
from typing import IO

from shardio.audio.decode import validate_file_size
from shardio.errors import BadSampleError, SettingsError
from shardio.importers.input_path import InputPath
from shardio.importers.record import DerivedBlob, Operation
from shardio.redaction import redact_command, redact_credentials
from shardio.storage import urls

_STDOUT_CHUNK_BYTES = 2**20
_STDERR_TAIL_BYTES = 50_000
_STDERR_MESSAGE_LENGTH = 500
# With `pipefail`, a pipeline fails if any command does. SIGPIPE only means that a reader needed no more input.
_SUCCESS_STATUSES = (0, 128 + signal.SIGPIPE)


def create_command_blob(input_path: InputPath, command: str) -> DerivedBlob:
    """Return a blob for the output of a `command` in the manifest `input_path`, without running it.

    Raises:
        SettingsError: If `allow_commands` is not set.
    """
    if not input_path.options.allow_commands:
        raise SettingsError(
            f"{input_path.redacted_url} has shell commands, such as {redact_command(command)!r:.200}. "
            "If you trust them, pass --allow-commands",
            parameter="allow_commands",
        )
    is_on_disk = not input_path.archive and not urls.get_scheme(input_path.root_url)
    working_directory = input_path.root_url if is_on_disk else None
    return DerivedBlob(Operation.COMMAND, [command, working_directory])


def run_command(command: str, working_directory: str | None) -> bytes:
    """Run `command` in a shell, and return its stdout.

    Raises:
        BadSampleError: If the command fails, or its output is empty or exceeds the file size limit.
    """
    shell = ["bash", "-o", "pipefail", "-c"] if shutil.which("bash") else ["sh", "-c"]
    output = bytearray()
    with (
        tempfile.TemporaryFile() as stderr_file,
        subprocess.Popen(
            [*shell, command],
            cwd=working_directory,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=stderr_file,
        ) as process,
    ):
        while process.stdout and (chunk := process.stdout.read(_STDOUT_CHUNK_BYTES)):
            output += chunk
            validate_file_size(len(output))
        if process.wait() in _SUCCESS_STATUSES and output:
            return bytes(output)
        stderr_tail = _read_stderr_tail(stderr_file)

    message = f"the command {redact_command(command)!r:.200} ended with status {process.returncode}"
    if not output:
        message += " and no output"
    if stderr_tail:
        message += f": {stderr_tail}"
    raise BadSampleError(message)


def _read_stderr_tail(stderr_file: IO[bytes]) -> str:
    """Return the end of `stderr_file` as one line, without credentials."""
    size = stderr_file.seek(0, io.SEEK_END)
    stderr_file.seek(max(0, size - _STDERR_TAIL_BYTES))
    lines = stderr_file.read().decode(errors="replace").splitlines()
    if size > _STDERR_TAIL_BYTES:
        del lines[:1]  # It can start in the middle of a URL.
    text = " ".join(map(redact_credentials, lines))
    return " ".join(text.split())[-_STDERR_MESSAGE_LENGTH:]
