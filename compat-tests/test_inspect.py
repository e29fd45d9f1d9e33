"""The Inspect AI provider: Inspect's own self-check in both modes, and whole evaluations."""

import anyio
import pytest
from inspect_ai.util import SandboxUnavailableError, SandboxUserUnsupportedError
from inspect_ai.util._sandbox.self_check import *
from inspect_sbx import SbxConfig, SbxEnvironment
from shell import REPO

pytestmark = pytest.mark.anyio

NEED_TMP = {
    "test_read_and_write_file_including_directory_absolute",
    "test_write_text_file_is_directory",
    "test_write_binary_file_is_directory",
    "test_cwd_absolute",
}
NEED_ANOTHER_USER = {"test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user"}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=["dedicated", "pooled"])
async def sandbox_env(request, stock):
    pool = stock("sbx pool create -q") if request.param == "pooled" else None
    for names, error in [
        (NEED_TMP, PermissionError),
        (NEED_ANOTHER_USER, SandboxUserUnsupportedError),
    ]:
        if pool and request.node.originalname in names:
            request.applymarker(pytest.mark.xfail(raises=error, strict=True))
    made = await SbxEnvironment.sample_init("task", SbxConfig(pool=pool), {})
    yield made["default"]
    await SbxEnvironment.sample_cleanup("task", None, made, False)
    assert stock("sbx ls -q") == ""


async def test_any_value_of_a_variable_arrives(sandbox_env):
    value = "s3cret a\\n\"b\" 'c' $HOME ${X} `d` # \\\r\n\t雪\\"
    assert (await sandbox_env.exec(["printenv", "V"], env={"V": value})).stdout == value + "\n"


async def test_a_cancelled_command_is_killed(sandbox_env):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(sandbox_env.exec, ["sh", "-c", "trap '' TERM; touch up; sleep 305"])
        await sandbox_env.exec(["sh", "-c", "until [ -e up ]; do sleep 0.02; done"], timeout=30)
        tasks.cancel_scope.cancel()
    assert "sleep 305" not in (await sandbox_env.exec(["ps", "-eo", "args"])).stdout


async def test_a_failure_of_sbx_is_not_taken_for_the_commands(sandbox_env, stock):
    assert (await sandbox_env.exec(["sh", "-c", "exit 125"])).returncode == 125
    assert (await sandbox_env.exec(["missing"])).returncode == 127
    assert "nowhere" in (await sandbox_env.exec(["true"], cwd="nowhere")).stderr
    stock(f"sbx kill {sandbox_env.id}")
    for attempt in [sandbox_env.exec(["true"]), sandbox_env.read_file("f")]:
        with pytest.raises(SandboxUnavailableError):
            await attempt


TASK = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes
from inspect_ai.solver import solver
from inspect_ai.util import sandbox

@solver
def run_it():
    async def solve(state, generate):
        state.output.completion = (await sandbox().exec(["sh", "script"])).stdout
        return state
    return solve

@task
def arithmetic():
    samples = [Sample("?", target=f"={n * 6}=", files={"script": f"echo =$(({n} * $(cat d/six)))=", "d/six": "6"}) for n in range(4)]
    return Task(samples, solver=run_it(), scorer=includes(), sandbox="sbx")
"""


@pytest.mark.parametrize("mode", ["dedicated", "pooled"])
def test_an_evaluation_finds_the_installed_provider_and_its_file(sh, mode):
    (sh.home / "task.py").write_text(TASK)
    line = f'pool = "{sh("sbx pool create -q")}"' if mode == "pooled" else 'user = "root"'
    (sh.home / "sbx.toml").write_text(
        f'\ufeff# as saved on Windows\r\n{line}\r\nnetwork = "none"\r\n'
    )
    sh(f"pip install -q --no-index --no-deps --no-build-isolation -t site {REPO}/inspect-sbx")
    sh(
        "PYTHONPATH=site inspect eval task.py --model mockllm/model --log-format json --display none"
    )
    log = sh.json("cat logs/*.json")
    assert log["status"] == "success", log["error"]
    assert log["results"]["scores"][0]["metrics"]["accuracy"]["value"] == 1
    assert sh("sbx ls -q") == ""
