"""Import errors carry their cause and location as attributes."""

import pytest

from shardio.errors import BadSampleError, MissingSampleFileError, StorageError
from shardio.importers.derived_blobs import materialize_blob
from shardio.importers.record import Audio, DerivedBlob, ErrorCode, FileRange, Operation, Problem
from shardio.storage.resolver import StoreResolver
from tests.importers.reading import RESOLVER
from tests.support.files import write_files


class FailingResolver(StoreResolver):
    """Fails every request before any I/O."""

    def resolve_url(self, url):
        raise StorageError("the request failed", url=url)


def create_ark_blob(path):
    return DerivedBlob(Operation.ARK_AUDIO, [FileRange(path), 0], path)


def test_problem_code_depends_on_the_error_type_not_the_message():
    assert Problem.from_error("m.json", 1, "a.wav", MissingSampleFileError("absent")).code == ErrorCode.MISSING_FILE
    assert Problem.from_error("m.json", 1, "a.wav", BadSampleError("no such file")).code is None


def test_blob_error_includes_only_a_path_other_than_the_blob_path(tmp_path):
    path = f"{tmp_path}/absent.ark"
    with pytest.raises(BadSampleError, match=r"^no such file$"):
        materialize_blob(create_ark_blob(path), RESOLVER)
    blob = DerivedBlob(Operation.STACK, [[Audio(FileRange(path))], [], None], path)
    with pytest.raises(BadSampleError, match=r"^no such file$"):
        materialize_blob(blob, RESOLVER)
    with pytest.raises(BadSampleError, match=r"absent\.ark: no such file$"):
        materialize_blob(blob._replace(path=f"{tmp_path}/other.wav"), RESOLVER)


def test_only_a_local_storage_failure_is_a_bad_sample():
    resolver = FailingResolver("", None)
    with pytest.raises(BadSampleError, match=r"^the request failed$"):
        materialize_blob(create_ark_blob("/data/a.ark"), resolver)
    with pytest.raises(StorageError):
        materialize_blob(create_ark_blob("s3://bucket/a.ark"), resolver)


def test_corrupt_archive_problem_includes_its_path_once(read_records, tmp_path):
    tar_path = write_files(tmp_path, {"a.tar": b"not a tar"})
    [problem] = read_records(tar_path)
    assert str(problem) == f"{tar_path}: the tar is truncated or corrupt, at its start"
