"""Inspect's `SandboxEnvironment`, on the `sbx` command."""

import errno
import json
import os
import shlex
import uuid
from subprocess import CompletedProcess
from typing import Any, Literal, overload

import anyio
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)

from . import cli
from .config import SbxConfig

LABEL = "inspect-run"
RUN = uuid.uuid4().hex
WORK = "/work"
FAILURE_OF_SBX, NOT_EXECUTABLE, NOT_FOUND = 125, 126, 127

# These may run as root, so the image's own PATH is not trusted.
SHELL = ["/bin/sh", "-c", 'PATH=/usr/sbin:/usr/bin:/sbin:/bin; export LC_ALL=C; eval "$0"']
PREPARE = f"""id -u -- "$1" >/dev/null 2>&1 || useradd -m -- "$1" || adduser -D -- "$1" &&
mkdir -p {WORK} && chown -- "$1" {WORK}"""
# Through a command, files have the user's permissions and the paths that commands see.
READ = 'head -c "$2" <"$1"'
WRITE = 'mkdir -p -- "$(dirname -- "$1")" && cat >"$1"'
FILE_ERRORS = [errno.EACCES, errno.EISDIR, errno.ENOENT, errno.ENOTDIR, errno.ENOSPC, errno.EROFS]


@sandboxenv(name="sbx")
class SbxEnvironment(SandboxEnvironment):
    def __init__(self, sandbox: str, workdir: str, user: str | None) -> None:
        """`user` is `None` in a pool."""
        super().__init__()
        self.id, self.workdir, self.user = sandbox, workdir, user

    @classmethod
    def config_files(cls) -> list[str]:
        return ["sbx.toml"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> SbxConfig:
        return SbxConfig.model_validate(config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        wish = SbxConfig.of(config)
        sandbox = await cli.output("create", "-q", f"-l{LABEL}={RUN}", *wish.create_arguments())
        if wish.pool is not None:
            return {"default": cls(sandbox, ".", None)}
        user = wish.user or "agent"
        try:
            await cli.output("exec", sandbox, "--", *SHELL, PREPARE, user)
        except BaseException:
            await _kill([sandbox])
            raise
        return {"default": cls(sandbox, WORK, user)}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        await _kill([environment.as_type(cls).id for environment in environments.values()])

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        listed = json.loads(await cli.output("ls", "--json"))
        await _kill([id] if id else [each["id"] for each in listed if LABEL in each["labels"]])

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        command = ["sbx", "shell", *self._place(None, user), self.id]
        return SandboxConnection(type="sbx", command=shlex.join(command))

    def _place(self, cwd: str | None, user: str | None) -> list[str]:
        flags = [f"--workdir={os.path.join(self.workdir, cwd or '')}"]
        if self.user is not None:
            return [*flags, f"--user={user or self.user}"]
        if user is not None:
            raise SandboxUserUnsupportedError(f"a pooled sandbox cannot act as {user}")
        return flags

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        limit = [] if timeout is None else [f"--timeout={timeout}"]
        arguments = ["exec", "--json", *limit, *self._place(cwd, user), self.id, "--", *cmd]
        done = await cli.run(arguments, _bytes(input or b""), env)
        if not done.stdout:
            return _not_run(done)
        ran = json.loads(done.stdout)
        most = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        stdout, stderr = (_tail(ran[name], most) for name in ["stdout", "stderr"])
        if ran["timed_out"]:
            raise SandboxTimeoutError(f"killed after {timeout} s", stdout, reason="command")
        # sbx itself says when a quota was the cause.
        stderr += done.stderr.decode(errors="replace")
        return ExecResult(done.returncode == 0, done.returncode, stdout, stderr)

    async def _on_file(self, words: list[str], stdin: bytes, user: str | None) -> bytes:
        """`words` are a script, the file, and the script's other arguments."""
        arguments = ["exec", *self._place(None, user), self.id, "--", *SHELL, *words]
        done = await cli.run(arguments, stdin)
        said = done.stderr.decode(errors="replace").strip()
        if done.returncode == 0:
            return done.stdout
        if done.returncode >= FAILURE_OF_SBX:
            raise _failure_of_sbx(said)
        # dash shortens some of these.
        cause = said.rpartition(": ")[2]
        code = next(
            (code for code in FILE_ERRORS if cause and os.strerror(code).startswith(cause)), None
        )
        raise OSError(said) if code is None else OSError(code, os.strerror(code), words[1])

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        await self._on_file([WRITE, file], _bytes(contents), user)

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...

    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...

    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        most = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        content = await self._on_file([READ, file, str(most + 1)], b"", user)
        if len(content) > most:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return content.decode() if text else content


def _bytes(content: str | bytes) -> bytes:
    return content.encode() if isinstance(content, str) else content


def _tail(text: str, most_bytes: int) -> str:
    return text.encode()[-most_bytes:].decode(errors="ignore")


def _not_run(done: CompletedProcess[bytes]) -> ExecResult[str]:
    said = done.stderr.decode(errors="replace").strip()
    if done.returncode == NOT_EXECUTABLE:
        raise PermissionError(said)
    if done.returncode == NOT_FOUND or said.startswith("sbx: cwd: "):
        return ExecResult(False, done.returncode, "", said)
    raise _failure_of_sbx(said)


def _failure_of_sbx(said: str) -> Exception:
    if said.startswith("sbx: user: "):
        return SandboxUserUnsupportedError(said)
    if said.startswith("sbx: more than "):
        return OutputLimitExceededError(SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR, None)
    return SandboxUnavailableError(said)


async def _kill(sandboxes: list[str]) -> None:
    """One that has ended already is no error, and any other ends when it idles out."""
    if sandboxes:
        with anyio.CancelScope(shield=True):
            await cli.run(["kill", "--", *sandboxes])
