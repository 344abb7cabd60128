import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples/train_sharded.py"


def losses(ranks):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, f"--nproc-per-node={ranks}", EXAMPLE, "--steps=4", "--length=512"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    return [*map(float, re.findall(r"loss (\S+)", subprocess.check_output(command, env=environment, text=True)))]


@pytest.mark.long
def test_two_ranks_train_as_one_does():
    found = losses(2)
    assert found == pytest.approx(losses(1), abs=1e-3)
    assert found[-1] < found[0] - 0.5
