"""Differential fuzzing: a tar either is rejected, or has the members that `tarfile` and `webdataset` read from it."""

import io
import posixpath
import tarfile
from functools import partial

import pytest
from webdataset.tariterators import group_by_keys, tar_file_expander

from shardio.importers import archives
from shardio.importers.file_names import HIDDEN_PATTERN
from shardio.importers.input_path import InputPath
from shardio.importers.options import ImportOptions
from tests.importers.reading import RESOLVER, get_causes, load_bytes
from tests.support.files import build_tar, write_files
from tests.support.fuzzing import FUZZ_ROUNDS, assert_only_shardio_errors
from tests.support.mutations import mutate_content

TAR_FORMATS = {"pax": tarfile.PAX_FORMAT, "gnu": tarfile.GNU_FORMAT, "ustar": tarfile.USTAR_FORMAT}
KEYS = ["a", "d" * 90 + "/" + "b" * 30, "语音"]
SAMPLE_MEMBERS = {f"{key}.{extension}": f"{extension} of {key}" for key in KEYS for extension in ("wav", "txt")}


def read_with_shardio(directory, tar_bytes):
    """Return the name and content of each member."""
    path = write_files(directory, {"x.tar": tar_bytes})
    members = []
    for member in archives.scan_archive(InputPath(str(path), ImportOptions(), RESOLVER, directory)):
        content = RESOLVER.read_bytes(*member.file_range)
        assert member.data in (None, content)
        members.append((member.name, content))
    return members


def read_with_tarfile(tar_bytes):
    """Return the normalized name and content of each file or link that is not hidden."""
    members = []
    with tarfile.open(fileobj=io.BytesIO(tar_bytes), ignore_zeros=True) as tar:
        for info in tar:
            name = posixpath.normpath("/" + info.name).lstrip("/")
            if (info.isfile() or info.issym() or info.islnk()) and not HIDDEN_PATTERN.search(name):
                members.append((name, tar.extractfile(info).read()))
    return members


def assert_members_match_tarfile(directory, tar_bytes):
    assert read_with_shardio(directory, tar_bytes) == read_with_tarfile(tar_bytes)


def generate_tar_with_links(rng):
    """Return a tar of five files, hard links and symbolic links, whose names may repeat."""
    names = rng.choices(["a.txt", "b.wav", "text", "d/a.txt", "d/c.spk"], k=5)
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for index, name in enumerate(names):
            info = tarfile.TarInfo(name)
            if index and rng.random() < 0.2:
                info.type = tarfile.LNKTYPE
                info.linkname = rng.choice(names[:index])
            elif rng.random() < 0.25:
                info.type = tarfile.SYMTYPE
                info.linkname = rng.choice(["", "", "../"]) + rng.choice(names)
            else:
                info.size = 1
            tar.addfile(info, io.BytesIO(b"%d" % index))
    return buffer.getvalue()


@pytest.mark.parametrize("tar_format", TAR_FORMATS.values(), ids=TAR_FORMATS)
def test_members_of_a_mutated_tar_match_tarfile(tmp_path, tar_format):
    original = build_tar(SAMPLE_MEMBERS, tar_format)
    assert len(read_with_shardio(tmp_path, original)) == len(SAMPLE_MEMBERS)
    check_tar = partial(assert_members_match_tarfile, tmp_path)
    assert_only_shardio_errors(lambda rng: mutate_content(rng, original), check_tar, 10 * FUZZ_ROUNDS)


def test_link_targets_match_tarfile(tmp_path):
    check_tar = partial(assert_members_match_tarfile, tmp_path)
    assert_only_shardio_errors(generate_tar_with_links, check_tar, 20 * FUZZ_ROUNDS)


@pytest.mark.parametrize("tar_format", TAR_FORMATS.values(), ids=TAR_FORMATS)
def test_no_webdataset_sample_is_silently_dropped(read_records, tmp_path, tar_format):
    def check_tar(tar_bytes):
        records = read_records(write_files(tmp_path, {"x.tar": tar_bytes}), format="webdataset")
        if get_causes(records):
            return
        records_by_key = {record.key: record for record in records}
        for sample in group_by_keys(tar_file_expander([{"url": "", "stream": io.BytesIO(tar_bytes)}])):
            record = records_by_key[posixpath.normpath(sample["__key__"])]
            if "wav" in sample:
                assert sample["wav"] in map(load_bytes, record.media.values())
            if "txt" in sample:
                assert record.fields["text"] == sample["txt"].decode().strip()

    original = build_tar(SAMPLE_MEMBERS, tar_format)
    assert_only_shardio_errors(lambda rng: mutate_content(rng, original), check_tar, 5 * FUZZ_ROUNDS)
