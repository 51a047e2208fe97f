import threading

import numpy as np
import pytest

import pelton as pt
from parallel.networks import every_count, network
from pelton import distributed as dist
from pelton.parallel import cpu_devices
from twins import Learner, assert_same, batch


def shards(devices, *values):
    return [pt.asarray(value, device=device) for value, device in zip(values, devices, strict=True)]


@every_count
def test_outputs_go_by_output_and_then_by_device(count):
    model, devices = network(), cpu_devices(count)
    executable = pt.jit(lambda x: (model(x), x + 1), dynamic={"x": {0: "rows"}}).compile(batch()[0])
    inputs = [batch(at, 2 + at)[0] for at in range(count)]
    outputs = executable.execute_sharded([shards(devices, *inputs)], devices)
    assert_same(outputs, [[model(x) for x in inputs], [x + 1 for x in inputs]])
    assert [[shard.device for shard in output] for output in outputs] == [devices] * 2


def test_one_device_is_chosen_at_the_call():
    executable, device = pt.jit(lambda x: x * 2).compile(pt.ones(2)), cpu_devices(3)[2]
    (result,) = executable.execute([pt.ones(2, device=device)], device)
    assert (result.tolist(), result.device) == ([2, 2], device)


def test_a_wrong_number_of_shards_lists_each_count():
    x = pt.ones(2)
    with pytest.raises(ValueError, match=r"needs 2 shards.*\[2, 3, 1\]"):
        pt.jit(lambda a, b, c: a + b + c).compile(x, x, x).execute_sharded([[x] * 2, [x] * 3, [x]], cpu_devices(2))


def test_no_shard_starts_if_one_does_not_fit():
    seen, devices = [], cpu_devices(2)
    executable = pt.jit(lambda x: pt.host_callback(seen.append, None, x)).compile(pt.ones(2))
    with pytest.raises(ValueError, match="shape"):
        executable.execute_sharded([shards(devices, [1.0, 2.0], [1.0])], devices)
    with pytest.raises(ValueError, match="distinct"):
        executable.execute_sharded([[pt.ones(2)] * 2], ["cpu", "cpu"])
    pt.sync()
    assert seen == []


def test_a_change_of_state_is_refused():
    x, y = batch()
    with pytest.raises(ValueError, match="changes state"):
        pt.jit(Learner().step).compile(x, y).execute_sharded([[x, x], [y, y]], cpu_devices(2))


def test_a_callback_runs_once_for_each_shard_and_all_at_once():
    seen, meeting, devices = [], threading.Barrier(3, timeout=60), cpu_devices(3)

    def note(x):
        meeting.wait()
        seen.append(x.item())

    executable = pt.jit(lambda x: pt.host_callback(note, None, x)).compile(pt.asarray(0.0))
    outputs, token = executable.execute_sharded([shards(devices, 1.0, 2.0, 3.0)], devices, with_tokens=True)
    token.wait()
    assert (outputs, sorted(seen), token.is_ready(), len(token)) == ([], [1, 2, 3], True, 3)


def test_the_token_waits_for_every_shard_and_reports_each_failure():
    release, devices = threading.Event(), cpu_devices(3)

    def check(x):
        if x < 0:
            raise ValueError(f"bad {x}")
        assert release.wait(60)
        return x

    executable = pt.jit(lambda x: pt.host_callback(check, pt.Spec((), pt.int64), x)).compile(pt.asarray(0))
    (outputs,), token = executable.execute_sharded([shards(devices, -1, 5, -2)], devices, with_tokens=True)
    with pytest.raises(ValueError, match="bad -1"):
        token[0].wait()
    assert not token.is_ready()
    release.set()
    with pytest.raises(ValueError, match=r"(?s)2 of 3 shards.*shard 0 .*bad -1.*shard 2 on cpu:2.*bad -2") as caught:
        token.wait()
    assert (sorted(caught.value.failures), outputs[1].item()) == ([0, 2], 5)


@every_count
def test_one_executable_serves_groups_of_any_size(count):
    devices = cpu_devices(count)
    executable = pt.jit(lambda x: (dist.all_reduce(x, "mean"), dist.all_gather(x))).compile(pt.ones(2))
    parts = np.arange(2 * count, dtype=np.float32).reshape(count, 2)
    means, wholes = executable.execute_sharded([shards(devices, *parts)], devices)
    assert [mean.tolist() for mean in means] == [parts.mean(0).tolist()] * count
    assert [whole.tolist() for whole in wholes] == [parts.ravel().tolist()] * count


def test_a_failing_shard_wakes_those_in_a_collective():
    devices, table = cpu_devices(3), pt.arange(4.0)
    executable = pt.jit(lambda index: dist.all_reduce(table[index])).compile(pt.asarray([0]))
    _, token = executable.execute_sharded([shards(devices, [1], [9], [2])], devices, with_tokens=True)
    with pytest.raises(IndexError, match=r"(?s)3 of 3.*since shard 1 has failed"):
        token.wait()
    (sums,) = executable.execute_sharded([shards(devices, [1], [3], [2])], devices)
    assert [each.item() for each in sums] == [6] * 3


def test_threads_share_the_devices():
    devices, totals = cpu_devices(3), {}
    executable = pt.jit(lambda x: dist.all_reduce(x)).compile(pt.asarray(0))

    def call(number):
        order = devices[:: (-1) ** number]
        runs = [executable.execute_sharded([shards(order, number, at, 0)], order) for at in range(20)]
        totals[number] = [outputs[0][1].item() for outputs in runs]

    threads = [threading.Thread(target=call, args=(number,)) for number in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert totals == {number: [number + at for at in range(20)] for number in range(4)}


def test_collectives_are_not_saved(tmp_path):
    with pytest.raises(NotImplementedError, match="collectives"):
        pt.jit(lambda x: dist.all_reduce(x)).compile(pt.ones(2)).save(tmp_path / "program")
