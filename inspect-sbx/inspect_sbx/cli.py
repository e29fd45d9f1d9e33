"""Running the `sbx` command."""

import os
import re
from collections.abc import AsyncIterable, Mapping, Sequence
from contextlib import suppress
from subprocess import CompletedProcess
from typing import TextIO

import anyio
from anyio.abc import Process
from inspect_ai.util import SandboxUnavailableError

ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r"})


def _env_file(env: Mapping[str, str]) -> TextIO:
    """It may hold secrets, so it travels in memory and not in argv."""
    for name in env:
        if not re.fullmatch(r"[A-Za-z_][\w.]*", name, re.ASCII):
            raise ValueError(f"{name!r} is not the name of a variable")
    file = os.fdopen(os.memfd_create("env"), "w", encoding="utf-8")
    file.writelines(f'{name}="{value.translate(ESCAPES)}"\n' for name, value in env.items())
    file.flush()
    return file


async def run(
    arguments: Sequence[str], stdin: bytes = b"", env: Mapping[str, str] | None = None
) -> CompletedProcess[bytes]:
    """`env` is for the sandbox."""
    with _env_file(env or {}) as file:
        flags = [f"--env-file=/dev/fd/{file.fileno()}"] if env else []
        command = ["sbx", arguments[0], *flags, *arguments[1:]]
        try:
            process = await anyio.open_process(command, pass_fds=[file.fileno()])
        except FileNotFoundError:
            raise SandboxUnavailableError("sbx is not on the PATH") from None

    outputs = [bytearray(), bytearray()]

    async def feed() -> None:
        assert process.stdin is not None
        with suppress(anyio.BrokenResourceError):
            await process.stdin.send(stdin)
            await process.stdin.aclose()

    async def read(stream: AsyncIterable[bytes] | None, output: bytearray) -> None:
        assert stream is not None
        async for piece in stream:
            output.extend(piece)

    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(feed)
            tasks.start_soon(read, process.stdout, outputs[0])
            tasks.start_soon(read, process.stderr, outputs[1])
        code = await process.wait()
    finally:
        with anyio.CancelScope(shield=True):
            await _end(process)
    return CompletedProcess(command, code, bytes(outputs[0]), bytes(outputs[1]))


async def _end(process: Process) -> None:
    """sbx passes a first signal on to its command, and at a second kills that and leaves."""
    with anyio.move_on_after(10), suppress(ProcessLookupError):
        while process.returncode is None:
            process.terminate()
            with anyio.move_on_after(1):
                await process.wait()
    with suppress(ProcessLookupError):
        process.kill()
    await process.aclose()


async def output(*arguments: str) -> str:
    done = await run(arguments)
    if done.returncode != 0:
        raise SandboxUnavailableError(done.stderr.decode(errors="replace").strip())
    return done.stdout.decode().strip()
