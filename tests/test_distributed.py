import importlib.util
import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def torchrun(script, **environment):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}".split()
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = {**os.environ, "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": loopback, **environment}
    done = subprocess.run(
        [sys.executable, *launch, ROOT / script], env=env, capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0, done.stderr[-6000:]
    return done.stdout


def test_ranks_agree_and_match_one_process_under_ddp_fsdp2_and_accelerate():
    torchrun("tests/distributed_worker.py", WITH_ACCELERATE="1" if importlib.util.find_spec("accelerate") else "")


def test_the_torchrun_example():
    assert float(torchrun("examples/distributed.py").split()[-1].rstrip("%")) > 88
