"""The installed bgops command, as a real process."""

import os
import subprocess
import sysconfig
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

BGOPS = Path(sysconfig.get_path("scripts")) / "bgops"

Environment = Mapping[str, str | None]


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


def run(
    args: Sequence[object], folder: Path, env: Mapping[str, str], stdin: str | bytes | None, timeout: float
) -> subprocess.CompletedProcess[str]:
    command = _command(args)
    try:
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


class Process(subprocess.Popen):
    """A command in the background. It writes to files, as a pipe that nobody reads would block it."""

    def __init__(self, args: Sequence[object], folder: Path, env: Mapping[str, str]) -> None:
        output = Path(tempfile.mkdtemp(prefix=".output-", dir=folder))
        self._stdout_file, self._stderr_file = output / "stdout", output / "stderr"
        with self._stdout_file.open("wb") as stdout, self._stderr_file.open("wb") as stderr:
            super().__init__(
                _command(args), cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr
            )

    @property
    def stdout_text(self) -> str:
        return _as_text(self._stdout_file.read_bytes())

    @property
    def stderr_text(self) -> str:
        return _as_text(self._stderr_file.read_bytes())

    def close(self) -> None:
        # SIGKILL also ends a process that SIGSTOP has frozen.
        self.kill()
        self.wait()


def _command(args: Sequence[object]) -> list[str]:
    return [str(BGOPS), *map(str, args)]


def _as_text(output: bytes) -> str:
    return output.decode(errors="replace")
