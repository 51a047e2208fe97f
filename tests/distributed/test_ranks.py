import os
import re
import subprocess
import sys

import pytest

from launching import launch
from pelton import distributed as dist

HEALTHY = [
    "a_share_of_the_cores",
    "collectives",
    "dtypes_and_layouts",
    "pytorchs_interface",
    "a_ring",
    "in_pieces",
    "a_slow_chain",
    "the_smallest_half_precision_gradient",
    "data_parallel",
    "accumulation",
    "compiled_accumulation",
    "a_gradient_penalty",
    "weights_that_only_some_ranks_use",
    "buckets_leave_during_backward",
    "a_forked_child_is_no_rank",
    "from_another_thread",
]


@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_ranks_agree_with_one_process(tmp_path, count):
    status, output = launch(tmp_path, count, *HEALTHY)
    assert (status, output.count("done")) == (0, count), output


def test_a_checkpoint_of_two_ranks_resumes_with_three(tmp_path):
    for count, function in ((2, "save_checkpoint"), (3, "resume")):
        status, output = launch(tmp_path, count, function)
        assert status == 0, output


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("other_programs", r"rank 0 is at all_reduce.* in the program (\w+); rank 1 is at .* in the program (?!\1)"),
        ("other_collectives", r"rank 0 is at all_reduce.*; rank 1 is at broadcast"),
        ("other_shapes", r"rank 0 is at all_reduce.*float32.2.*; rank 1 is at all_reduce.*float32.3"),
        ("other_stages", "in stage 1; rank 1 is at all_reduce.* in stage 0"),
        ("other_models", "do not agree"),
        ("one_leaves_early", "rank 1 is at its exit"),
        ("one_exits_with_an_error", "rank 1 is at its exit"),
        ("all_receive", "is at recv from rank 0"),
        ("nothing_is_sent", "rank 0 is at recv from rank 1"),
        ("one_raises", "the rank's own error"),
        ("one_dies", ""),
        ("one_program_fails", "out of (range|bounds)"),
        ("an_error_is_never_read", "do not agree"),
    ],
)
def test_a_fault_ends_the_job(tmp_path, function, message):
    status, output = launch(tmp_path, 2, function)
    assert status != 0, output
    assert re.search(message, output), output


def test_a_ring_of_receives_ends_the_job(tmp_path):
    status, output = launch(tmp_path, 3, "all_receive")
    assert status != 0 and re.search(r"is at recv from rank \d; rank \d is at recv from", output), output


def run_python(code, **environment):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=os.environ | environment)


@pytest.mark.parametrize(
    ("environment", "message"),
    [({"RANK": "0", "WORLD_SIZE": "2"}, "not with torchrun"), ({"OMPI_COMM_WORLD_SIZE": "2"}, "MPI's own launcher")],
)
def test_processes_that_mpi_has_not_joined_are_refused(environment, message):
    assert message in run_python("import pelton; pelton.distributed.init()", **environment).stderr


def test_asking_leaves_mpi4py_usable():
    done = run_python("import pelton; pelton.distributed.is_available(); from mpi4py import MPI; MPI.COMM_WORLD.rank")
    assert done.returncode == 0, done.stderr


def test_without_mpi_the_error_says_what_to_install():
    code = "import sys; sys.modules['mpi4py'] = None; import pelton.distributed as d; print(d.is_available()); d.init()"
    done = run_python(code)
    assert done.stdout == "False\n"
    assert "pip install 'pelton[distributed]'" in done.stderr


def test_asking_does_not_start_mpi():
    assert (dist.is_available(), dist.is_initialized()) == (True, False)
    assert "mpi4py.MPI" not in sys.modules
    with pytest.raises(RuntimeError, match="init"):
        dist.local_rank()
