"""Scripts that run on several gloo ranks, on loopback."""

import contextlib
import gc
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path


def results_of(script, *arguments):
    """What each of the script's ranks gave to `finish`."""
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")]))
    settings = {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(
        [sys.executable, script, *arguments],
        env=os.environ | settings,
        stdout=subprocess.PIPE,
        text=True,
        process_group=0,
    ) as parent:
        try:
            output = parent.communicate(timeout=400)[0]
        finally:  # the other ranks of one that failed would wait for it
            with contextlib.suppress(ProcessLookupError):
                os.killpg(parent.pid, signal.SIGKILL)
    assert parent.returncode == 0
    by_rank = dict(json.loads(line[7:]) for line in output.splitlines() if line[:7] == "result:")
    return [by_rank[rank] for rank in range(len(by_rank))]


def fork(count):
    """Returns in each of so many ranks, with its number, and with torchrun's variables set.

    Call it after the imports, which take longer than most cases, and which the ranks then share.
    """
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(probe.getsockname()[1]))
    os.environ.update(WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
    gc.freeze()  # or each collection would go through the modules, and so copy their memory
    for rank in range(count):
        if os.fork() == 0:
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
            return rank
    os._exit(any(os.wait()[1] for _ in range(count)))


def finish(result):
    line = f"\nresult:{json.dumps([int(os.environ['RANK']), result])}\n"
    os.write(1, line.encode())  # in one piece, since the ranks share a pipe
