"""The whole private run, in one process and under torchrun with two."""

import os
import re
import socket
import subprocess
import sys

import pytest

from batchrules_tools.common import ROOT


def torchrun():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    place = ["--master-addr", "127.0.0.1", "--master-port", str(port)]
    return ["-m", "torch.distributed.run", "--nproc-per-node", "2", *place]


@pytest.mark.parametrize("launcher", [list, torchrun], ids=["alone", "torchrun"])
def test_private_fine_tuning_learns_within_its_budget(launcher):
    example = ROOT / "examples/pretrained/private_fine_tuning.py"
    command = [sys.executable, *launcher(), example, "--seed", "0", "--steps", "12"]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    ((accuracy, epsilon),) = re.findall(r"accuracy (\d+)%.*epsilon ([\d.]+)", done.stdout)
    assert int(accuracy) > 80 and 5 < float(epsilon) <= 8
    assert "12/12" in done.stderr
