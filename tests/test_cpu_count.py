"""`get_cpu_count` under cgroup quotas and launchers, on a simulated node."""

import os

import pytest

from shardio import concurrency
from shardio.concurrency import get_cpu_count

SRUN_WITH_4_TASKS = {"SLURM_CPUS_ON_NODE": "16", "SLURM_STEP_TASKS_PER_NODE": "1(x2),4", "SLURM_NODEID": "2"}


@pytest.fixture
def simulate_node(tmp_path, monkeypatch):
    """Return a function that sets the CPU count and environment of this process and its ancestors, and files."""
    monkeypatch.setattr(concurrency, "_PROC_DIRECTORY", tmp_path / "proc")
    monkeypatch.setattr(concurrency, "_CGROUP_DIRECTORY", tmp_path / "cgroup")

    def simulate(processes, files=()):
        files = dict(files)
        cpu_counts = {0: processes[0][0]}
        for process_id, (cpu_count, environment) in enumerate(processes, start=os.getpid()):
            cpu_counts[process_id] = cpu_count
            files[f"proc/{process_id}/environ"] = "".join(f"{name}={value}\0" for name, value in environment.items())
            files[f"proc/{process_id}/stat"] = f"{process_id} (a) b) S {process_id + 1} 0"
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(os, "environ", dict(processes[0][1]))
        monkeypatch.setattr(os, "sched_getaffinity", lambda process_id: range(cpu_counts[process_id]))

    return simulate


@pytest.mark.parametrize(
    ("membership", "limits", "process_count", "expected_count"),
    [
        ("0::/", {}, 1, 16),
        ("0::/", {}, 4, 4),
        ("0::/", {}, 32, 1),
        ("0::/", {"cpu.max": "max 100000"}, 1, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 1, 3),
        ("0::/", {"cpu.max": "800000 100000"}, 2, 4),
        ("0::/", {"cpu.max": "6400000 100000"}, 2, 8),
        ("0::/a/b:c", {"a/cpu.max": "200000 100000", "a/b:c/cpu.max": "400000 100000"}, 1, 2),
        ("0::/a/b:c", {"a/cpu.max": "max 100000", "a/b:c/cpu.max": "400000 100000"}, 1, 4),
        ("3:cpuset:/\n2:cpu,cpuacct:/a", {"cpu/a/cpu.cfs_quota_us": "300\n", "cpu/a/cpu.cfs_period_us": "50\n"}, 2, 3),
        ("2:cpu:/docker/id", {"cpu/cpu.cfs_quota_us": "200", "cpu/cpu.cfs_period_us": "100"}, 1, 2),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 1, 16),
    ],
)
def test_quota_is_divided(simulate_node, membership, limits, process_count, expected_count):
    files = {f"cgroup/{name}": text for name, text in limits.items()}
    simulate_node([(16, {})], files | {"proc/self/cgroup": membership})
    assert get_cpu_count(process_count) == expected_count


TORCHRUN_RANK = {"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"}
MPI_RANK = {"OMPI_COMM_WORLD_LOCAL_RANK": "1", "OMPI_COMM_WORLD_LOCAL_SIZE": "4"}
LAUNCHES = {
    "taskset": ([(2, {}), (64, {})], 2),
    "torchrun in a cpuset": ([(16, TORCHRUN_RANK), (16, {}), (64, {})], 4),
    "mpirun binds a wrapper script": ([(4, MPI_RANK), (4, MPI_RANK), (64, {})], 4),
    "srun binds each task": ([(4, SRUN_WITH_4_TASKS)], 4),
    "srun tasks share a cpuset": ([(16, SRUN_WITH_4_TASKS)], 4),
    "one srun task runs torchrun": ([(16, {"SLURM_CPUS_ON_NODE": "16"} | TORCHRUN_RANK)], 4),
    "batch script without srun": ([(16, {"SLURM_CPUS_ON_NODE": "16", "SLURM_NTASKS_PER_NODE": "4"})], 16),
}


@pytest.mark.parametrize(("processes", "expected_count"), LAUNCHES.values(), ids=LAUNCHES)
def test_only_a_shared_affinity_is_divided(simulate_node, processes, expected_count):
    simulate_node(processes)
    assert get_cpu_count() == expected_count
