"""Fixtures for the packing tests."""

from contextlib import ExitStack

import pytest

from tests.support.corpora import write_manifest


@pytest.fixture
def manifest(tmp_path):
    """A NeMo manifest of 60 FLAC files."""
    return write_manifest(tmp_path / "raw", 60)


@pytest.fixture
def start_dask_cluster(tmp_path):
    """A function that starts a Dask cluster on the loopback interface and returns its scheduler's address."""
    from distributed import LocalCluster

    with ExitStack() as clusters:

        def start_cluster(worker_count, threads_per_worker):
            cluster = LocalCluster(
                n_workers=worker_count,
                threads_per_worker=threads_per_worker,
                local_directory=tmp_path / "dask-workers",
                host="127.0.0.1",
                dashboard_address="127.0.0.1:0",
                worker_dashboard_address="127.0.0.1:0",
            )
            return clusters.enter_context(cluster).scheduler_address

        yield start_cluster
