"""Unmodified `huggingface_hub`, on the local backend."""

import errno
import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import huggingface_hub
import pytest
from huggingface_hub import HfApi, Sandbox, SandboxPool, Volume
from huggingface_hub.errors import BadRequestError, SandboxCommandError, SandboxError
from shell import eventually
from websockets.sync.client import connect

pytestmark = pytest.mark.usefixtures("stock")


@pytest.fixture(params=["dedicated", "pooled"])
def sandbox(request, stock):
    if request.param == "dedicated":
        with Sandbox.create(env={"GREETING": "hello"}) as sandbox:
            yield sandbox
    else:
        with SandboxPool() as pool, pool.create(env={"GREETING": "hello"}) as sandbox:
            yield sandbox


def running():
    return [job.id for job in HfApi().list_jobs(status="RUNNING")]


def test_the_client_is_the_pinned_one():
    assert huggingface_hub.__version__ == "2.9.0"


def test_commands(sandbox):
    assert sandbox.run("echo $GREETING $N", env={"N": 4}).stdout == "hello 4\n"
    assert sandbox.run(["cat"], stdin="a\u2028b\u0085€").stdout == "a\u2028b\u0085€"
    assert sandbox.run("seq 200000").stdout.split() == [str(n) for n in range(1, 200001)]
    with pytest.raises(SandboxCommandError, match="oops"):
        sandbox.run("echo oops >&2; exit 3")
    slow = sandbox.run("echo one; sleep 300", timeout=0.3, check=False)
    assert (slow.stdout, slow.timed_out, slow.signal) == ("one\n", True, 9)
    assert "SBX_TOKEN" not in (env := sandbox.run("env").stdout) and "SBX_SERVER" not in env
    assert os.environ["HF_TOKEN"] not in env


def test_background_processes(sandbox):
    process = sandbox.run(["sleep", "300"], background=True)
    assert [(p.pid, p.running) for p in sandbox.processes()] == [(process.pid, True)]
    assert (process.kill(), process.kill()) == (True, False)


def test_files(sandbox):
    sandbox.files.write("/d/a b+雪.txt", "text")
    sandbox.files.write("/d/empty", b"")
    assert [(e.name, e.size) for e in sandbox.files.list("/d")] == [("a b+雪.txt", 4), ("empty", 0)]
    assert sandbox.files.read_text("/d/a b+雪.txt") == "text"
    assert sandbox.files.read("/d/empty") == b""
    sandbox.files.mkdir("/d/e/f")
    assert sandbox.files.stat("/d/e/f").type == "dir"
    sandbox.files.delete("/d", recursive=True)
    assert not sandbox.files.exists("/d")


def test_parallel_transfers(sandbox, tmp_path):
    large, smaller = random.randbytes(21_000_000), random.randbytes(5_000_001)
    (tmp_path / "up").write_bytes(large)
    sandbox.files.upload(tmp_path / "up", "/data", mode="444")
    sandbox.files.download("/data", tmp_path / "down")
    assert (tmp_path / "down").read_bytes() == large
    sandbox.files.write("/data", smaller)
    assert sandbox.files.read("/data") == smaller
    assert sandbox.files.stat("/data").mode == "444"


def test_the_port_proxy_carries_http_and_websocket(sandbox):
    source = Path(__file__).with_name("websocket_echo.py").read_text()
    sandbox.run(["python3", "-c", source], background=True)
    url, headers = sandbox.proxy_url_for(8080, "/dir/?a=1"), sandbox.proxy_headers
    eventually(lambda: httpx2.get(url, headers=headers).status_code == 200)
    seen = httpx2.get(url, headers=headers).text
    assert seen.startswith("/dir/?a=1\n")
    assert not any(secret.split()[-1] in seen for secret in headers.values())
    assert httpx2.get(url).status_code == 401
    with connect(
        sandbox.proxy_url_for(8080, scheme="wss://"), additional_headers=headers
    ) as socket:
        for word in ["one", "two"]:
            socket.send(word)
            assert socket.recv(30) == word.upper()


def test_a_second_process_connects_with_the_id_alone(sandbox, stock):
    sandbox.files.write("/note", "from the first")
    code = f"print(Sandbox.connect({sandbox.id!r}).files.read_text('/note'))"
    assert stock(f'python -c "from huggingface_hub import Sandbox; {code}"') == "from the first"


def test_a_killed_sandbox_is_gone(sandbox):
    Sandbox.kill(sandbox.id)
    with pytest.raises(SandboxError, match="not running|no longer exists"):
        Sandbox.connect(sandbox.id)


def test_a_pool_packs_its_hosts_and_ends_them():
    with SandboxPool(sandboxes_per_host=4) as pool, ThreadPoolExecutor(8) as threads:
        sandboxes = list(threads.map(lambda _: pool.create(), range(8)))
        assert sorted(pool.host_ids) == sorted(running()) and pool.num_hosts == 2
        assert len({(s.host_id, s.run("id -u").stdout) for s in sandboxes}) == 8
    assert running() == []


def test_a_second_process_joins_a_pool_with_and_without_the_cache(stock):
    code = """
import sys, huggingface_hub as hub
calls = []
hub.get_session().event_hooks["request"].append(lambda request: calls.append(request.url.path))
print(hub.SandboxPool.connect(sys.argv[1]).create().host_id, any("/jobs" in c for c in calls))
"""
    with SandboxPool() as pool:
        (host,) = pool.host_ids
        assert len(list(stock.home.glob(f".cache/huggingface/sandbox/*/*/{pool.name}.json"))) == 1
        join = f'python -c "$CODE" {pool.name}'
        assert stock(join, CODE=code) == f"{host} False"
        assert stock(join, CODE=code, HF_HOME=str(stock.home / "elsewhere")) == f"{host} True"


def test_secrets_reach_the_sandbox_and_not_the_api():
    with Sandbox.create(secrets={"KEY": "hush"}, labels={"team": "rl"}) as sandbox:
        assert sandbox.run("echo $KEY").stdout == "hush\n"
        (job,) = HfApi().list_jobs(status="RUNNING", labels={"team": "rl"})
        assert job.id == sandbox.id and "hush" not in repr(job)


@pytest.mark.parametrize("network", ["none", {"allow": []}, {"allow": ["LocalHost:81", "::1"] * 2}])
def test_a_network_policy_is_echoed_and_enforced(network):
    connect = "python3 -c \"import socket; print(socket.socket().connect_ex(('127.0.0.1', 80)))\""
    with SandboxPool() as pool, Sandbox.create(network=network) as dedicated:
        assert pool.create().run(connect).stdout == f"{errno.ECONNREFUSED}\n"
        for sandbox in [dedicated, pool.create(network=network)]:
            assert sandbox.run(connect).stdout == f"{errno.EACCES}\n"


def test_what_this_machine_cannot_provide_is_an_error():
    data = Volume(type="dataset", source="lab/data", mount_path="/data")
    with pytest.raises(BadRequestError, match="only this machine's CPUs.*a10g-small"):
        Sandbox.create(flavor="a10g-small")
    with pytest.raises(BadRequestError, match="cannot mount.*lab/data"):
        Sandbox.create(volumes=[data])
    for wish, field in [({"ssh": True}, "ssh"), ({"expose_public": [80]}, "portsPublic")]:
        with pytest.raises(BadRequestError, match=f"{field}: .* cannot provide"):
            HfApi().run_job(image="debian", command=["true"], **wish)
    assert running() == []


def test_a_long_list_comes_in_pages():
    api, label = HfApi(), {"batch": "pages"}
    made = [api.run_job(image="debian", command=["true"], labels=label).id for _ in range(103)]
    assert [job.id for job in api.list_jobs(labels=label)] == made[::-1]
