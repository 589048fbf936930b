"""executor= with the executors of concurrent.futures."""

import json
import multiprocessing
import threading
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor

import pytest

import gradvar
from backends import GPUS, only
from gradvar.parity import _problem
from gradvar.parity._sharding import executors, shards
from sharding import RUNS, cut_finely, everything, torch_module, watch_sweeps


@pytest.fixture(autouse=True)
def _many_shards(monkeypatch):
    cut_finely(monkeypatch)


class Backwards(Executor):
    """Runs nothing until the caller waits, and then only the newest task."""

    def __init__(self, monkeypatch, before_each=lambda: None):
        self.queued, self.futures, self.most_queued = [], [], 0
        receive = executors.Flight.receive

        def run_one_and_receive(flight):
            before_each()
            future, function, arguments = self.queued.pop()
            try:
                future.set_result(function(*arguments))
            except Exception as error:
                future.set_exception(error)
            return receive(flight)

        monkeypatch.setattr(executors.Flight, "receive", run_one_and_receive)

    def submit(self, function, *arguments):
        self.futures.append(Future())
        self.queued.append((self.futures[-1], function, arguments))
        self.most_queued = max(self.most_queued, len(self.queued))
        return self.futures[-1]


@pytest.fixture(scope="module", params=["threads", "processes"])
def pool(request):
    spawn = multiprocessing.get_context("spawn")
    threaded = request.param == "threads"
    with ThreadPoolExecutor(3) if threaded else ProcessPoolExecutor(2, spawn) as executor:
        yield executor


@pytest.mark.parametrize("name", RUNS)
def test_a_pool_gives_the_local_bits(pool, name):
    local = gradvar.parity_variance(**RUNS[name])
    pooled = gradvar.parity_variance(**RUNS[name], executor=pool, device="cpu")
    assert everything(pooled) == everything(local)


@pytest.mark.parametrize("name", RUNS)
def test_shards_add_up_to_the_uncut_run(name, monkeypatch):
    swept = watch_sweeps(monkeypatch)
    cut = gradvar.parity_variance(**RUNS[name])
    assert len(swept) >= 8
    monkeypatch.undo()
    whole = gradvar.parity_variance(**RUNS[name])
    tolerance = 1e-7 if name == "sweep" else 1e-13  # its network is float32
    assert (cut, cut.bound) == pytest.approx((whole, whole.bound), rel=tolerance, abs=0)


@pytest.mark.parametrize("name", RUNS)
def test_the_order_of_finishing_changes_nothing_and_few_are_in_flight(name, monkeypatch):
    local = gradvar.parity_variance(**RUNS[name])
    monkeypatch.setattr(shards, "WINDOW", 5)
    executor = Backwards(monkeypatch)
    backwards = gradvar.parity_variance(**RUNS[name], executor=executor, device="cpu")
    assert everything(backwards) == everything(local)
    assert executor.most_queued == 5 < len(executor.futures)


def test_a_torch_module():
    pytest.importorskip("torch")
    net = torch_module()
    with ThreadPoolExecutor(3) as threads:
        pooled = gradvar.parity_variance(6, net, executor=threads)
    assert everything(pooled) == everything(gradvar.parity_variance(6, net))
    assert pooled.backend == "torch:cpu"


@only(["emulator", *GPUS])
def test_a_worker_uses_its_gpu_in_smaller_steps(backend, monkeypatch):
    monkeypatch.setattr(_problem, "_GPU_SHARD_WORK", {4: 16})
    net = gradvar.MLP.random([12, 9, 1])
    swept = watch_sweeps(monkeypatch)
    with ThreadPoolExecutor(1) as thread:
        pooled = gradvar.parity_variance(12, net, executor=thread)
    assert (pooled.backend, swept) == (backend.label, [0, 1, 2, 3])
    assert everything(pooled) == everything(gradvar.parity_variance(12, net, device="cuda"))
    assert pooled == pytest.approx(gradvar.parity_variance(12, net), rel=1e-5)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, MemoryError])
def test_a_failure_cancels_the_rest_and_keeps_what_is_finished(failure, monkeypatch, tmp_path):
    run, path = {**RUNS["layers"], "device": "cpu"}, tmp_path / "run.json"
    expected = gradvar.parity_variance(**run)

    def fail_once_three_are_done(*_):
        if len(swept) == 3:
            raise failure

    with monkeypatch.context() as patch:
        if failure is KeyboardInterrupt:  # in the caller
            swept, executor = watch_sweeps(patch), Backwards(patch, fail_once_three_are_done)
        else:  # in a worker
            swept, executor = watch_sweeps(patch, fail_once_three_are_done), Backwards(patch)
        with pytest.raises(failure):
            gradvar.parity_variance(**run, executor=executor, checkpoint=path)
    assert len(executor.queued) > 1
    assert all(future.cancelled() for future, *_ in executor.queued)
    assert set(map(int, json.loads(path.read_text())["waiting"])) == set(swept)

    rest = watch_sweeps(monkeypatch)
    assert everything(gradvar.parity_variance(**run, checkpoint=path)) == everything(expected)
    assert sorted(swept + rest) == list(range(len(executor.futures)))


def test_an_executor_that_is_shut_down_midway_ends_the_call(monkeypatch):
    waiting, receive = threading.Event(), executors.Flight.receive
    watch_sweeps(monkeypatch, lambda _: waiting.wait())
    with ThreadPoolExecutor(1) as thread:

        def shut_down_and_receive(flight):
            thread.shutdown(wait=False, cancel_futures=True)
            waiting.set()
            return receive(flight)

        monkeypatch.setattr(executors.Flight, "receive", shut_down_and_receive)
        with pytest.raises(RuntimeError, match="executor cancelled shard"):
            gradvar.parity_variance(**RUNS["layers"], executor=thread, device="cpu")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"executor": "a scheduler"}, TypeError, "executor must be"),
        ({"executor": ThreadPoolExecutor}, TypeError, "executor must be"),
        ({"method": "sampled"}, ValueError, "drop executor"),
        ({"d": 40}, ValueError, "method='auto' samples at d=40; use method='exact'"),
        ({"d": 60, "method": "exact"}, ValueError, "past the limit"),
        ({"device": "tpu"}, ValueError, "device must be"),
    ],
)
def test_refusals(arguments, error, message):
    with ThreadPoolExecutor(1) as thread, pytest.raises(error, match=message):
        gradvar.parity_variance(**{"d": 8, "executor": thread, **arguments})
