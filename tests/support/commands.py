"""The installed bgops command, as a real process."""

import os
import signal
import subprocess
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryFile, mkdtemp
from typing import IO

from tests.support.forking import ForkedChild, ForkServer
from tests.support.waiting import wait_until

BGOPS = Path(sysconfig.get_path("scripts")) / "bgops"

Environment = Mapping[str, str | None]

_fork_servers: list[ForkServer] = []


def environment(changes: Environment) -> dict[str, str]:
    """This process's variables with `changes`, where None removes one."""
    return {name: value for name, value in {**os.environ, **changes}.items() if value is not None}


def as_bytes(stdin: str | bytes | None) -> bytes:
    return stdin.encode() if isinstance(stdin, str) else stdin or b""


def outcome(args: Sequence[str], code: int, stdout: bytes, stderr: bytes) -> subprocess.CompletedProcess[str]:
    """A command's result as text. No input excuses a traceback, so every command is checked for one."""
    result = subprocess.CompletedProcess(args, code, _as_text(stdout), _as_text(stderr))
    assert "Traceback" not in result.stderr, result.stderr
    return result


@contextmanager
def forking() -> Iterator[None]:
    """Within this, commands are forked unless they are given `fork=False`. Benchmarks must not use it."""
    with closing(ForkServer()) as server:
        _fork_servers.append(server)
        try:
            yield
        finally:
            _fork_servers.remove(server)


def run(
    args: Sequence[object],
    folder: Path,
    env: Mapping[str, str],
    stdin: str | bytes | None,
    timeout: float,
    *,
    fork: bool = True,
) -> subprocess.CompletedProcess[str]:
    command = _command(args)
    try:
        if server := _fork_server(env, fork):
            return _run_forked(server, command, folder, env, as_bytes(stdin), timeout)
        done = subprocess.run(
            command,
            cwd=folder,
            env=env,
            input=as_bytes(stdin),
            capture_output=True,
            timeout=timeout,
            check=False,
        )
    except subprocess.TimeoutExpired as error:
        error.add_note(_as_text(error.stderr or b""))
        raise
    return outcome(command, done.returncode, done.stdout, done.stderr)


class Process:
    """A command in the background. It writes to files, as a pipe that nobody reads would block it."""

    def __init__(
        self, args: Sequence[object], folder: Path, env: Mapping[str, str], *, fork: bool = True
    ) -> None:
        output = Path(mkdtemp(prefix=".output-", dir=folder))
        self._stdout_file, self._stderr_file = output / "stdout", output / "stderr"
        self._child: ForkedChild | subprocess.Popen[bytes]
        with (
            Path(os.devnull).open("rb") as stdin,
            self._stdout_file.open("wb") as stdout,
            self._stderr_file.open("wb") as stderr,
        ):
            if server := _fork_server(env, fork):
                self._child = server.start(_command(args), folder, env, (stdin, stdout, stderr))
            else:
                self._child = subprocess.Popen(
                    _command(args), cwd=folder, env=env, stdin=stdin, stdout=stdout, stderr=stderr
                )
        self.pid = self._child.pid

    @property
    def returncode(self) -> int | None:
        return self._child.returncode

    @property
    def stdout_text(self) -> str:
        return _as_text(self._stdout_file.read_bytes())

    @property
    def stderr_text(self) -> str:
        return _as_text(self._stderr_file.read_bytes())

    @property
    def is_frozen(self) -> bool:
        """Whether every one of its threads has stopped."""
        if self.returncode is not None:
            return False
        state = os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return state is not None and state.si_code == os.CLD_STOPPED

    def poll(self) -> int | None:
        return self._child.poll()

    def wait(self, timeout: float | None = None) -> int:
        return self._child.wait(timeout)

    def send_signal(self, number: signal.Signals) -> None:
        self._child.send_signal(number)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)

    def freeze(self) -> None:
        """Returns once it has stopped.

        SIGSTOP goes to one thread, which stops the others only when it next gets the CPU. Until then they
        go on working, and on a busy machine that is long enough to commit a batch.
        """
        self.send_signal(signal.SIGSTOP)
        self.wait_until_frozen()

    def wait_until_frozen(self) -> None:
        """Also for a command that stops itself."""
        wait_until(lambda: self.is_frozen or self.poll() is not None, "the command to stop")
        assert self.is_frozen, f"the command exited {self.returncode} instead of stopping\n{self.stderr_text}"

    def thaw(self) -> None:
        assert self.is_frozen, "the command is not frozen"
        self.send_signal(signal.SIGCONT)
        wait_until(lambda: not self.is_frozen, "the command to continue")

    def close(self) -> None:
        # SIGKILL also ends a process that SIGSTOP has frozen.
        self.kill()
        self.wait()


def _fork_server(env: Mapping[str, str], fork: bool) -> ForkServer | None:
    return next((server for server in _fork_servers if fork and server.can_start(env)), None)


def _run_forked(
    server: ForkServer, command: list[str], folder: Path, env: Mapping[str, str], text: bytes, timeout: float
) -> subprocess.CompletedProcess[str]:
    with TemporaryFile() as stdin, TemporaryFile() as stdout, TemporaryFile() as stderr:
        stdin.write(text)
        stdin.seek(0)
        child = server.start(command, folder, env, (stdin, stdout, stderr))
        try:
            code = child.wait(timeout)
        except subprocess.TimeoutExpired as error:
            error.stderr = _contents(stderr)
            raise
        finally:
            child.send_signal(signal.SIGKILL)
            child.wait()
        return outcome(command, code, _contents(stdout), _contents(stderr))


def _contents(file: IO[bytes]) -> bytes:
    file.seek(0)
    return file.read()


def _command(args: Sequence[object]) -> list[str]:
    return [str(BGOPS), *map(str, args)]


def _as_text(output: bytes) -> str:
    return output.decode(errors="replace")
