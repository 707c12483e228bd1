"""Running several ranks: one after another in this process, or under torchrun."""

import os
import socket
from itertools import islice

from mploader import Loader
from support import plain, python, start_python, through_json


def steps_of(loader, limit=None):
    """Pairs of an element and whether it is padding."""
    return [(plain(element), loader.padding) for element in islice(loader, limit)]


def on_rank(dataset, rank, size, remainder="keep", workers=0, state=None, limit=None):
    """The rank's steps, and its state after them."""
    options = {"rank": rank, "world_size": size, "remainder": remainder, "start_method": "fork"}
    with Loader(dataset, workers, **options) as loader:
        if state is not None:
            loader.load_state_dict(state)
        return steps_of(loader, limit), through_json(loader.state_dict())


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def torchrun(size, path, *arguments, **options):
    flags = [f"--nproc-per-node={size}", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    return python("-m", "torch.distributed.run", *flags, path, *arguments, env=env, **options)


def start_ranks(size, path, *arguments):
    """With no launcher, so that one rank's death does not end the others. Returns their output."""
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "JAX_PLATFORMS": "cpu", "WORLD_SIZE": str(size)}
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    ranks = [
        start_python(path, *arguments, env=env | {"RANK": str(rank)}, cwd=path.parent)
        for rank in range(size)
    ]
    try:
        return [process.communicate(timeout=150) for process in ranks]
    finally:
        for process in ranks:
            process.kill()
