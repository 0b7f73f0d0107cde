import socket
import subprocess
import sys

import jax
import orbax.checkpoint as ocp
import two_hosts
from oracle import assert_trees_close


def test_two_processes_match_one(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    hosts = [
        subprocess.Popen([sys.executable, two_hosts.__file__, address, rank, tmp_path / "model"])
        for rank in "01"
    ]
    try:
        assert [host.wait(timeout=180) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()

    alone = two_hosts.train(jax.devices()[:1], None)
    expected = {"jit": alone, "shard_map": alone}
    restored = ocp.StandardCheckpointer().restore(tmp_path / "model", expected)
    assert all(len(v.devices()) == 1 for v in jax.tree.leaves(restored))
    assert_trees_close(restored, expected)
