"""`sbx --backend hf`, against a fake of the Hub."""

import hashlib
import json
import signal
import time

import pytest
from huggingface_hub import _sandbox
from huggingface_hub._jobs_api import _create_job_spec
from huggingface_hub.cli._cli_utils import parse_volumes
from shell import REPO, SERVER, eventually
from web import Web

VOLUMES = [
    "hf://lab/model:/m",
    "hf://datasets/lab/data@v1/train/part:/data:ro",
    "hf://spaces/lab/app@refs/pr/3/src:/src",
    "hf://buckets/lab/out/run:/out:rw",
]


def once(answer, wanted=lambda request: True):
    answers = [answer]
    return lambda request: answers and wanted(request) and answers.pop()


def is_create(request):
    return (request.method, request.path) == ("POST", "/api/jobs/me")


@pytest.mark.parametrize("image", ["ubuntu:24.04", "https://hf.co/spaces/lab/env"])
def test_a_spec_is_what_the_stock_client_would_send(sh, hub, image):
    sh(f"""sbx create {image} --namespace lab --server official --flavor a10g-small -e A=1 -s B=2 \
        -l team=rl --idle-timeout 90 --scheduling-timeout 2h -v {" -v ".join(VOLUMES)}""")
    (ours,) = hub.specs()
    nonce, mount = ours["labels"]["hf-sandbox-nonce"], ours["environment"]["SBX_SERVER_MOUNT"]
    _, env, secrets, volumes = _sandbox._bootstrap_job_spec(
        _sandbox.HfApi(endpoint=hub.url),
        hub.token,
        env={"A": "1"},
        secrets={"B": "2"},
        volumes=parse_volumes(VOLUMES),
        idle_timeout=90,
        forward_hf_token=False,
        sandbox_token=_sandbox._derive_sandbox_token(hub.token, nonce),
    )
    env["SBX_SERVER_MOUNT"] = volumes[-1].mount_path = mount
    labels = {"hf-sandbox": "1", "hf-sandbox-mode": "dedicated", "hf-sandbox-nonce": nonce}
    assert ours == _create_job_spec(
        image=image,
        command=["/bin/sh", "-c", (REPO / "sbx-protocol/src/bootstrap.sh").read_text()],
        env=env,
        secrets=secrets,
        flavor="a10g-small",
        timeout="24h",
        scheduling_timeout="2h",
        labels=labels | {"team": "rl"},
        volumes=volumes,
        expose=[49983],
    )
    asked = [request.path for request in hub.requests if request.path.startswith("/api/jobs")]
    assert all(path.startswith("/api/jobs/lab") for path in asked)


@pytest.mark.parametrize("command", ["create", "run -- true", "pool create"])
def test_without_a_server_both_ways_are_named_and_nothing_is_asked_for(sh, hub, command):
    said = sh.error(f"sbx {command}", SBX_SERVER_URL="", SBX_SERVER_SHA256="")
    assert "just publish" in said and "--server official" in said and said.count("\n") == 1
    assert "set both" in sh.error(f"sbx {command}", SBX_SERVER_SHA256="")
    assert "64 hex digits" in sh.error(f"sbx {command}", SBX_SERVER_SHA256="abc")
    assert "not http(s)" in sh.error(f"sbx {command}", SBX_SERVER_URL="-O/etc/passwd")
    assert hub.requests == []


def test_a_pool_grows_with_its_own_server_on_any_machine(sh, hub):
    pool = sh("sbx pool create -q --per-host 1 --scheduling-timeout 1h")
    for _ in range(2):
        sh(f"sbx create --pool {pool}", SBX_SERVER_URL="", SBX_SERVER_SHA256="", HF_HOME="other")
    first, second = hub.specs()
    for field in ["environment", "volumes", "schedulingTimeoutSeconds"]:
        assert first[field] == second[field]
    assert [(v["type"], v["source"]) for v in first["volumes"]] == [("model", "lab/servers")]


def test_the_token_enters_a_job_only_when_it_is_forwarded(sh, hub):
    pool = sh("sbx pool create -q")
    show = "sh -c 'echo ${HF_TOKEN-none}'"
    assert sh(f"sbx run -- {show}; sbx run --pool {pool} -- {show}") == "none\nnone"
    said = sh.error("echo HF_TOKEN=$HF_TOKEN >.env; sbx create --env-file .env")
    assert "HF_TOKEN holds your token" in said and hub.token not in said
    assert not any(hub.token in f"{r.path}{r.query}{r.body}" for r in hub.requests)
    assert sh(f"grep -rl {hub.token} .cache .local || true") == ""

    for where in ["", f"--pool {pool}", "--backend local"]:
        assert sh(f"sbx run {where} --forward-hf-token -- {show}") == hub.token
    forwarded = hub.specs()[-1]
    assert forwarded.pop("secrets")["HF_TOKEN"] == hub.token
    assert hub.token not in json.dumps(forwarded)


def test_the_token_is_found_as_the_stock_client_finds_it(sh, hub):
    sh(r"""
        mkdir -p .cache/huggingface xdg/huggingface home
        echo hf_default >.cache/huggingface/token; echo hf_xdg >xdg/huggingface/token
        printf ' hf_home\r\n\r\n' >home/token; echo hf_path >home/other
        printf '[other]\nhf_token = hf_no\n\n[oauth-work]\nhf_token = hf_profile\n' >home/stored_tokens
    """)
    del sh.env["HF_TOKEN"]
    for name, value, token in [
        ("HF_TOKEN", "", "hf_default"),
        ("XDG_CACHE_HOME", str(sh.home / "xdg"), "hf_xdg"),
        ("HF_HOME", "~/home", "hf_home"),
        ("HF_TOKEN_PATH", "~/home/other", "hf_path"),
        ("HUGGING_FACE_HUB_TOKEN", "hf_old", "hf_old"),
        ("HF_TOKEN", "hf_new\n", "hf_new"),
        ("HF_PROFILE", "work", "hf_profile"),
    ]:
        sh.env[name], hub.token = value, token
        assert (
            sh("sbx ls -q; python -c 'import huggingface_hub as h; print(h.get_token())'") == token
        )
    assert '"home"' in sh.error("sbx ls", HF_PROFILE="home")


def test_a_missing_or_wrong_token_is_named(sh, hub):
    assert "hf auth login" in sh.error("sbx ls", HF_TOKEN="")
    assert "Invalid credentials" in sh.error("sbx ls", HF_TOKEN="hf_wrong")
    said = sh.error("sbx ls", HF_TOKEN="Bearer hf_secret")
    assert "HF_TOKEN holds" in said and "hf_secret" not in said
    assert "127.0.0.1:1: Connection refused" in sh.error(
        "sbx ls", HF_ENDPOINT="http://127.0.0.1:1", HTTP_PROXY=""
    )


def test_a_ci_run_trades_its_identity_for_a_token(sh, hub):
    def provider(request):
        if request.path == "/identity" and request.headers["authorization"] == "Bearer runner":
            return 200, {}, {"value": f"jwt for {request.query}"}
        if request.path == "/oauth/token":
            return 200, {}, {"access_token": hub.token}

    hub.interceptors.append(provider)
    sh.env |= {"HF_TOKEN": "hf_wrong", "HF_OIDC_RESOURCE": "lab/repo"}
    assert "HF_OIDC_ID_TOKEN" in sh.error("sbx ls")
    sh.env |= {"GITHUB_ACTIONS": "true", "ACTIONS_ID_TOKEN_REQUEST_TOKEN": "runner"}
    sh.env["ACTIONS_ID_TOKEN_REQUEST_URL"] = f"{hub.url}/identity"
    sh("sbx ls; hf jobs ps")
    ours, stock = (r.json() for r in hub.requests if r.path == "/oauth/token")
    for exchange in ours, stock:
        assert exchange.pop("subject_token").startswith("jwt for audience=http%3A%2F%2F127")
    assert ours == stock


def test_every_page_of_a_list_is_read(sh, hub):
    made = [sh("sbx create -q") for _ in range(5)]
    hub.page_size = 2
    assert sh("sbx ls -q").split() == made


def test_no_credential_follows_a_redirect_or_a_link_to_elsewhere(sh, hub):
    sandbox = sh("sbx create -q")
    sh.env["NO_PROXY"] = "127.0.0.1"
    with Web(lambda _: (200, {}, [])) as elsewhere:
        redirect = 307, {"location": f"{elsewhere.url}/x"}, b""
        for command, interceptor in [
            ("ls", once(redirect)),
            ("create", once(redirect)),
            (f"exec {sandbox} -- true", once(redirect, lambda r: r.path == "/v1/exec")),
            ("ls", once((200, {"link": f'<{elsewhere.url}/x>; rel="next"'}, []))),
        ]:
            hub.interceptors = [interceptor]
            assert f"{elsewhere.url}/x, where no credential is sent" in sh.error(f"sbx {command}")
        assert elsewhere.requests == []


def test_a_rate_limit_is_waited_out_and_announced(sh, hub):
    limited = 429, {"ratelimit": '"api";r=0;t=1'}, {"error": "Too many requests"}
    hub.interceptors.append(once(limited, is_create))
    began, ran = time.monotonic(), sh.run("sbx run -- echo done")
    assert (ran.stdout, ran.stderr) == ("done\n", "sbx: rate limited; waiting 1 s\n")
    assert time.monotonic() - began >= 1 and hub.stages() == ["CANCELED"]


@pytest.mark.parametrize("command", ["create", "pool create"])
def test_a_job_that_fails_shows_its_last_logs(sh, hub, command):
    # Without this label the backend runs the job's own command, which has no network to fetch by.
    hub.change_spec = lambda spec: spec["labels"].pop("hf-sandbox")
    said = sh.error(f"sbx {command}")
    assert "exit code: 1" in said and f"cannot get {sh.env['SBX_SERVER_URL']}" in said


def never_answer(spec):
    del spec["labels"]["hf-sandbox"]
    spec["command"] = ["sh", "-c", "seq 100; sleep 300"]


@pytest.mark.parametrize("command", ["create", "pool create"])
def test_a_job_that_never_answers_is_cancelled_and_shows_its_last_logs(sh, hub, command):
    hub.change_spec = never_answer
    said = sh.error(f"sbx {command} --start-timeout 0.5")
    assert "start timeout" in said and "| 99 | 100\n" in said
    assert hub.stages() == ["CANCELED"]


@pytest.mark.parametrize("command", ["create", "run -- true", "pool create"])
def test_ctrl_c_cancels_a_job_that_is_starting(sh, hub, command):
    hub.change_spec = never_answer
    process = sh.start(f"exec sbx {command}")
    eventually(lambda: any(request.path == "/health" for request in hub.requests))
    process.send_signal(signal.SIGINT)
    assert (process.wait(30), hub.stages()) == (130, ["CANCELED"])


def test_a_certificate_that_is_not_trusted_is_named(stock):
    sandbox = stock("sbx create -q")
    said = stock.error(
        f"sbx --backend hf exec {sandbox} -- true",
        SSL_CERT_FILE="/etc/ssl/certs/ca-certificates.crt",
    )
    assert "certificate" in said


@pytest.mark.parametrize("is_official", [False, True])
def test_the_smoke_test_passes_and_leaves_nothing_running(sh, hub, is_official):
    hub.is_official = is_official
    flags = "--server official" if is_official else ""
    assert sh(f"{REPO}/scripts/smoke-hf sbx {flags}").count("ok  ") == 9
    assert hub.stages() == ["CANCELED"] * 2


def test_the_official_server_is_driven_with_protocol_3_alone(sh, hub):
    hub.is_official = True
    pool = sh("sbx pool create -q --server official --per-host 2")
    hosts = [sh(f"sbx create -q --pool {pool}").split(".")[0] for _ in range(3)]
    assert hosts[0] == hosts[1] != hosts[2]
    assert sh(f"seq 5 | sbx map --pool {pool} -- echo | wc -l") == "5"
    assert "`labels` feature" in sh.error(f"sbx create --pool {pool} -l a=b")
    assert "`stdin` feature" in sh.error(f"printf '\\377' | sbx run --pool {pool} -- cat")
    assert "`bytes` feature" in sh.run(f"sbx run --pool {pool} -- printf '\\377'").stderr


def test_a_sandbox_whose_server_ignores_its_policy_is_ended(sh, hub):
    def drop_policy(request):
        request.body = request.body.replace(b'"network"', b'"ignored"')

    hub.interceptors.append(drop_policy)
    hub.change_spec = lambda spec: spec["environment"].pop("SBX_NETWORK", None)
    for where in ["", f"--pool {sh('sbx pool create -q')}"]:
        assert "did not apply the network policy" in sh.error(f"sbx create --network none {where}")
    assert sh("sbx ls -q") == ""


def test_what_is_published_is_what_a_job_is_told_to_fetch(sh, hub):
    sh.evaluate(f"{REPO}/scripts/publish lab/sbx")
    sh("sbx create")
    told, server = hub.specs()[0]["environment"], SERVER.read_bytes()
    assert hub.files[told["SBX_SERVER_URL"].removeprefix(hub.url)] == server
    assert told["SBX_SERVER_SHA256"] == hashlib.sha256(server).hexdigest()
    hub.is_private = True
    assert "is lab/sbx public?" in sh.error(f"{REPO}/scripts/publish lab/sbx")
    assert "OWNER/NAME" in sh.error(f'{REPO}/scripts/publish "lab/x\'; id"')
