"""Runs scripts in forks of a process that has imported TRL or verl's packages, which saves each phase its imports.

python warm_server.py SOCKET serves; python warm_server.py SOCKET PROCESSES SCRIPT [ARG]... is the command to check.
"""

import json
import os
import runpy
import socket
import sys
import tempfile
from pathlib import Path


def ask(address, processes, argv):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        socket.send_fds(connection, [b"."], [1])
        request = {"processes": processes, "argv": argv, "cwd": str(Path.cwd()), "environment": dict(os.environ)}
        connection.sendall(json.dumps(request).encode() + b"\n")
        sys.exit(int(connection.recv(16) or 1))


def serve(address):
    import gc
    import select
    import signal

    gc.disable()
    sys.path.append(str(Path(__file__).parents[2]))  # a stack's environment has no rlqual
    _preload()
    server = socket.socket(socket.AF_UNIX)
    server.bind(address)
    server.listen(64)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    print("ready", flush=True)
    while sys.stdin not in select.select([server, sys.stdin], [], [])[0]:  # it ends with the tests
        with server.accept()[0] as connection:
            if not os.fork():
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                server.close()
                _answer(connection)
                os._exit(0)


def _preload():
    from importlib import import_module
    from importlib.util import find_spec

    sys.path.append(str(Path(__file__).parents[1] / "stacks" / "shims"))
    by_package = {
        "vllm": "cpu_vllm vllm.v1.worker.cpu_worker",
        "deepspeed": "deepspeed",
        "trl": "trl.trainer.grpo_trainer rlqual.adapters.trl.observer rlqual.adapters.trl.containment",
        "verl": "datasets fastapi hydra openai ray tensordict torch.distributed.fsdp transfer_queue",
        "torchdata": "torchdata.stateful_dataloader",
        "transformers": "peft transformers.models.gpt2.modeling_gpt2 transformers.models.llama.modeling_llama",
    }
    for names in (names for package, names in by_package.items() if find_spec(package)):
        for name in filter(find_spec, names.split()):
            import_module(name)
    from transformers import AutoTokenizer  # noqa: F401

    import rlqual.recorder.loop  # noqa: F401
    from rlqual.workers.worker import preload

    preload("rlqual.adapters.script.hooks", "rlqual.replay.process", "numpy.ma")


def _answer(connection):
    import select
    import signal

    output = socket.recv_fds(connection, 1, 1)[1][0]
    request = json.loads(connection.makefile().readline())
    with tempfile.TemporaryDirectory() as scratch:
        forks = [_fork(request, rank, output, scratch) for rank in range(request["processes"])]
        status = 0
        while forks and not status and not select.select([connection], [], [], 0.02)[0]:
            for pid in list(forks):
                if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                    forks.remove(pid)
                    status = status or os.waitstatus_to_exitcode(ended[1])
        for pid in forks:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    if not select.select([connection], [], [], 0)[0]:
        connection.send(str(status).encode(), socket.MSG_NOSIGNAL)


def _fork(request, rank, output, scratch):
    if pid := os.fork():
        return pid
    import atexit

    status = 1
    try:
        atexit._clear()
        for stream in (1, 2):
            os.dup2(output, stream)
        _run(request, rank, scratch)
        status = 0
    except SystemExit as error:
        status = error.code or 0
    except BaseException as error:
        sys.last_value = error
        sys.excepthook(type(error), error, error.__traceback__)
    finally:
        atexit._run_exitfuncs()
        sys.stdout.flush()
        os._exit(status)


def _run(request, rank, scratch):
    import numpy
    import torch

    from rlqual.adapters.script import hooks

    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["environment"])
    numpy.random.seed()  # forks share the server's random state, which would hide a missing seed
    torch.seed()
    if (size := request["processes"]) > 1:
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
        os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
        torch.distributed.init_process_group("gloo", f"file://{scratch}/store", rank=rank, world_size=size)
    if "RLQUAL_SESSION" in os.environ:
        hooks.install()
    sys.path[1:1] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    sys.argv = request["argv"][request["argv"][0] == "-u" :]
    if sys.argv[0] == "-m":
        del sys.argv[0]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        return
    sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    if len(sys.argv) == 2:
        serve(sys.argv[1])
    else:
        ask(sys.argv[1], int(sys.argv[2]), sys.argv[3:])
