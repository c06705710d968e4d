"""The program behind `ForkServer`: it imports bgops once, and then forks a command for each request.

It is run as a script and imports nothing from the tests, so a command finds no trace of them.
"""

import atexit
import gc
import importlib
import os
import pickle
import pkgutil
import runpy
import socket
import sys
import threading

# The command never imports these, and importing `__main__` would run it.
_LEFT_OUT = {"__main__", "alembic", "celery"}


def import_bgops() -> None:
    package = importlib.import_module("bgops")
    for module in pkgutil.walk_packages(package.__path__, "bgops."):
        if module.name.split(".")[1] not in _LEFT_OUT:
            importlib.import_module(module.name)
    # Otherwise a command's first collection would touch, and so copy, every page.
    gc.freeze()


def serve(channel: socket.socket) -> list[int]:
    """Returns only in a forked command, with the descriptors of its request and its three streams."""
    while True:
        message, descriptors, _, _ = socket.recv_fds(channel, 1, 4)
        if not message:
            os._exit(0)
        # The middle process exits at once, which leaves the command to be adopted by the test's process.
        if (middle := os.fork()) == 0:
            if (command := os.fork()) == 0:
                return descriptors
            channel.sendall(f"{command}\n".encode())
            os._exit(0)
        os.waitpid(middle, 0)
        channel.sendall(b"adopted\n")
        for descriptor in descriptors:
            os.close(descriptor)


def become_command(request: int, *streams: int) -> None:
    with os.fdopen(request, "rb") as file:
        argv, folder, environment = pickle.load(file)
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    python_path = environment.get("PYTHONPATH")
    extra_paths = python_path.split(os.pathsep) if python_path else []
    sys.path[:0] = map(os.path.abspath, [os.path.split(argv[0])[0], *extra_paths])
    sys.argv = argv
    try:
        runpy.run_path(argv[0], run_name="__main__")
    except SystemExit as request_to_exit:
        if isinstance(request_to_exit.code, int):
            exit_quickly(request_to_exit.code)
        raise


def exit_quickly(code: int) -> None:
    """Takes the interpreter's own steps, except freeing every module, which costs more than most commands."""
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


if __name__ == "__main__":
    import_bgops()
    with socket.socket(fileno=int(sys.argv[1])) as requests:
        received = serve(requests)
    become_command(*received)
