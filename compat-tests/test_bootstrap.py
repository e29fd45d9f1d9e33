"""The bootstrap, in roots that hold a shell and little else, and the server that it starts."""

import hashlib
import re
import shutil
import socket
import subprocess
from pathlib import Path

import httpx2
import pytest
from shell import REPO, SERVER, eventually
from web import Web

SCRIPT = (REPO / "sbx-protocol/src/bootstrap.sh").read_text()
PAYLOAD = b"#!/bin/sh\necho ran$SBX_SERVER_URL\n"


class Root:
    def __init__(self, path, shell, web):
        self.path, self.shell, self.web = path, shell, web
        for name in ["bin", "dev", "proc", "volume"]:
            (path / name).mkdir()
        (path / "dev/null").touch()
        self.add("sh", "cat", "chmod", "mkdir", "rm")

    def add(self, *names):
        for name in names:
            is_applet = self.shell == "busybox" and name not in ["curl", "openssl"]
            program = shutil.which("busybox" if is_applet else "dash" if name == "sh" else name)
            shutil.copy(program, self.path / "bin" / name)
            needed = subprocess.run(["ldd", program], capture_output=True, text=True, check=True)
            for library in re.findall(r"(?<!\S)/\S+", needed.stdout):
                (self.path / library[1:]).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(library, self.path / library[1:])

    def write_program(self, path, script):
        (self.path / path).parent.mkdir(exist_ok=True)
        (self.path / path).write_text(f"#!/bin/sh\n{script}\n")
        (self.path / path).chmod(0o755)

    def start(self, content, expected=None, **env):
        self.web.answer = lambda request: (
            (200, {}, content) if request.path == "/cdn" else (302, {"location": "/cdn"}, b"")
        )
        (self.path / "volume/server").write_bytes(content)
        (self.path / "volume/server").chmod(0o755)
        settings = {
            "PATH": "/bin",
            "SBX_SERVER_URL": f"{self.web.url}/lab/sbx/resolve/main/server",
            "SBX_SERVER_SHA256": hashlib.sha256(expected or content).hexdigest(),
            "SBX_SERVER_MOUNT": "/volume",
        }
        namespaces = ["--pid", "--fork", "--kill-child", "--mount-proc", f"--root={self.path}"]
        return subprocess.Popen(
            [shutil.which("unshare"), *namespaces, "/bin/sh", "-c", SCRIPT],
            env=settings | env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, *args, **env):
        return self.start(*args, **env).communicate(timeout=60)[0]

    def assert_refuses(self, cause, *args, **env):
        job = self.start(*args, **env)
        said = job.communicate(timeout=60)[0]
        assert job.returncode == 1 and cause in said and "ran" not in said.split()
        assert list((self.path / "tmp").iterdir()) == []

    def fetchers(self):
        return {re.match(r"\w+", r.headers["user-agent"])[0].lower() for r in self.web.requests}


@pytest.fixture(params=["dash", "busybox"])
def root(request, tmp_path):
    with Web(None) as web:
        yield Root(tmp_path, request.param, web)


@pytest.fixture(params=[["wget"], ["curl"], []], ids=["wget", "curl", "volume"])
def fetchers(request, root):
    root.add(*request.param)
    return set(request.param)


def test_the_shipped_server_comes_up_and_runs_a_command(root, fetchers):
    root.add("sha256sum")
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    job = root.start(SERVER.read_bytes(), SBX_TOKEN="t", SBX_PORT=str(port), SBX_BIND="127.0.0.1")
    try:
        assert eventually(job.stdout.readline) == f"sbx-server: listening on 127.0.0.1:{port}\n"
        events = httpx2.post(
            f"http://127.0.0.1:{port}/v1/exec",
            headers={"x-sandbox-token": "t"},
            json={"cmd": "cat /proc/1/comm"},
        )
        assert '"data":"sbx-server\\n"' in events.text and root.fetchers() == fetchers
    finally:
        job.kill()
        job.wait()


@pytest.mark.parametrize("tool", ["sha256sum", "openssl"])
def test_a_wrong_digest_never_executes(root, fetchers, tool):
    root.add(tool)
    assert root.run(PAYLOAD) == "ran\n"
    for excuse in ["", "1"]:
        root.assert_refuses("SHA-256 is", PAYLOAD, b"other", SBX_ALLOW_UNVERIFIED_SERVER=excuse)


def test_the_file_is_not_executable_while_it_is_checked(root, fetchers):
    root.write_program("tmp/.sbx-server", "echo stale")
    root.write_program("bin/sha256sum", "[ -x /tmp/.sbx-server ] && echo early || echo inert")
    root.assert_refuses("SHA-256 is inert,", PAYLOAD)


def test_only_a_missing_hash_tool_can_be_excused(root):
    for excuse in ["", "0", "true"]:
        root.assert_refuses("neither sha256sum", PAYLOAD, SBX_ALLOW_UNVERIFIED_SERVER=excuse)
    said = root.run(PAYLOAD, SBX_ALLOW_UNVERIFIED_SERVER="1")
    assert "not verified" in said and said.endswith("\nran\n")
    root.write_program("bin/sha256sum", "exit 1")
    root.assert_refuses("sha256sum failed", PAYLOAD, SBX_ALLOW_UNVERIFIED_SERVER="1")


def test_each_way_of_fetching_gives_way_to_the_next(root):
    root.add("sha256sum", "wget", "curl")
    assert (root.run(PAYLOAD), root.fetchers()) == ("ran\n", {"wget"})
    root.write_program("bin/wget", "exit 1")
    assert (root.run(PAYLOAD), root.fetchers()) == ("ran\n", {"wget", "curl"})
    nowhere = {"SBX_SERVER_URL": "http://127.0.0.1:1/server"}
    assert root.run(PAYLOAD, **nowhere).endswith("ran\n")
    root.assert_refuses("cannot get http://127.0.0.1:1", PAYLOAD, SBX_SERVER_MOUNT="", **nowhere)


def test_the_shipped_server_is_at_most_2_mb():
    assert Path(SERVER).stat().st_size <= 2_000_000
