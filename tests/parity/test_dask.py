"""executor= and --scheduler with a real Dask cluster of processes, on loopback."""

import json
import os
import signal
import socket

import numpy as np
import pytest

import gradvar
from gradvar.cli import main
from sharding import RUNS, cut_finely, everything, torch_module

distributed = pytest.importorskip("distributed")


@pytest.fixture(autouse=True)
def _many_shards(monkeypatch):
    cut_finely(monkeypatch)


def started(tmp_path_factory):
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            local_directory=str(tmp_path_factory.mktemp("dask")),
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    yield from started(tmp_path_factory)


@pytest.fixture
def idle_client(tmp_path_factory):
    """For counting tasks. On the shared cluster, a failed run's shards may still be running."""
    yield from started(tmp_path_factory)


@pytest.mark.parametrize("name", RUNS)
def test_the_workers_give_the_local_bits(client, name):
    spread = gradvar.parity_variance(**RUNS[name], executor=client, device="cpu")
    assert everything(spread) == everything(gradvar.parity_variance(**RUNS[name]))


def test_a_torch_module(client):
    pytest.importorskip("torch")
    net = torch_module()
    spread = gradvar.parity_variance(6, net, executor=client)
    assert everything(spread) == everything(gradvar.parity_variance(6, net))


def test_a_result_that_is_reported_lost_as_it_arrives_still_counts(client, monkeypatch):
    """As when its worker dies then. The scheduler reports it again once it has been redone."""
    fetch = distributed.Future._result

    async def lost_for_a_moment(future, *arguments, **keywords):
        result = await fetch(future, *arguments, **keywords)
        future._state.lose()
        client.loop.call_later(0.01, future._state.finish)
        return result

    monkeypatch.setattr(distributed.Future, "_result", lost_for_a_moment)
    spread = gradvar.parity_variance(**RUNS["sweep"], executor=client, device="cpu")
    assert everything(spread) == everything(gradvar.parity_variance(**RUNS["sweep"]))


def test_a_workers_error_reaches_the_caller(client):
    net = gradvar.MLP.random([12, 5, 5, 1], activation="gelu")
    for matrix in net.weights:
        matrix *= 1e20
    with pytest.raises(OverflowError, match="scale it down"):
        gradvar.parity_variance(12, net, executor=client)


def test_the_command_line_takes_the_schedulers_address(idle_client, capsys):
    address = idle_client.scheduler.address
    with distributed.get_task_stream(idle_client) as stream:
        assert main(["parity", "13", "--json", "--device", "cpu", "--scheduler", address]) == 0
    [row] = json.loads(capsys.readouterr().out)
    assert row["variance"] == gradvar.parity_variance(13, device="cpu")
    assert sum("run_shard" in task["key"] for task in stream.data) == 16


def test_the_command_line_names_a_scheduler_that_does_not_answer(capsys):
    import dask

    with socket.socket() as unheard, dask.config.set({"distributed.comm.timeouts.connect": 0.2}):
        unheard.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unheard.getsockname()[1]}"
        assert main(["parity", "8", "--scheduler", address]) == 1
    assert f"--scheduler {address}" in capsys.readouterr().err
    assert main(["parity", "8", "--scheduler", ""]) == 1
    assert "--scheduler is empty" in capsys.readouterr().err


@pytest.mark.slow
def test_a_worker_that_is_killed_midway_changes_nothing(client, tmp_path):
    victim = tmp_path / "victim"

    def die_once_at_the_middle_shard():
        from gradvar.parity._problem import Kernels

        sweep = Kernels.sweep

        def doomed(self, shard, shards, report):
            if shard == shards // 2 and not victim.exists():
                victim.write_text(str(os.getpid()))
                os.kill(os.getpid(), signal.SIGKILL)
            return sweep(self, shard, shards, report)

        Kernels.sweep = doomed

    workers = client.run(os.getpid).values()
    client.run(die_once_at_the_middle_shard)
    spread = gradvar.parity_variance(**RUNS["sweep"], executor=client, device="cpu")
    assert int(victim.read_text()) in workers
    assert everything(spread) == everything(gradvar.parity_variance(**RUNS["sweep"]))
    client.wait_for_workers(2)  # closing a cluster while it restarts a worker is slow


@pytest.mark.slow
def test_the_workers_moments_merge_into_those_of_the_whole(client):
    grads = np.random.default_rng(0).normal(1, 2, (50, 7))
    total = gradvar.Moments()
    for part in client.gather(client.map(gradvar.moments, np.split(grads, [3, 21]))):
        total.merge(part)
    np.testing.assert_allclose(total.variance, grads.var(axis=0, ddof=1), rtol=1e-12)
    assert total.snr.stderr == pytest.approx(gradvar.snr(grads).stderr, rel=1e-9)
