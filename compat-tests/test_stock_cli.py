"""`hf sandbox` and `hf jobs`, on the local backend."""

import pytest


@pytest.mark.parametrize("is_pooled", [False, True])
def test_every_command_on_a_sandbox(stock, is_pooled):
    pool = f"--pool {stock('hf sandbox pool create -q')}" if is_pooled else ""
    sandbox = stock(f"hf sandbox create -q -e A=1 {pool}")
    ran = stock.run(f"hf sandbox exec {sandbox} -e B=2 -- sh -c 'echo $A$B; exit 7'")
    assert (ran.stdout, ran.returncode) == ("12\n", 7)
    assert stock.run(f"hf sandbox exec {sandbox} --timeout 0.2 -- sleep 300").returncode == 124
    stock(f"seq 1000 >up; hf sandbox cp up {sandbox}:/f; hf sandbox cp {sandbox}:/f down")
    stock("cmp up down")
    stock(f"hf sandbox spawn {sandbox} -- sleep 300")
    listed = stock.json(f"hf sandbox process ls {sandbox} --json")
    (sleeper,) = (process for process in listed if process["status"] == "running")
    stock(f"hf sandbox process kill {sandbox} {sleeper['pid']}")
    assert "running" not in stock(f"hf sandbox process ls {sandbox} --json")
    stock(f"hf sandbox kill local/{sandbox}")
    assert stock("sbx ls -q") == ""


def test_pools_and_kill_all(stock):
    pool = stock("hf sandbox pool create -q --per-host 3")
    (listed,) = stock.json("hf sandbox pool ls --json")
    assert (listed["id"], int(listed["per_host"])) == (pool, 3)
    assert stock.json(f"hf sandbox pool delete {pool} -y --json")["hosts_terminated"] == 1
    stock("hf sandbox create; hf sandbox pool create")
    assert stock.json("hf sandbox kill --all -y --json") == {"jobs": 2}
    assert stock("hf jobs ps -q") == ""


def test_jobs(stock):
    job = stock("hf sandbox create -q -l team=rl")
    assert stock("hf jobs ps -q -l team=rl --status running") == job
    (inspected,) = stock.json(f"hf jobs inspect {job} --json")
    assert inspected["status"]["stage"] == "RUNNING"
    assert inspected["durations"]["running_secs"] is not None
    stock(f"hf jobs cancel {job}")
    assert "listening on" in stock(f"hf jobs logs {job}")
    assert stock("hf jobs ps -q") == "" and job in stock("hf jobs ps -a -q")


def test_logs_without_follow_end_although_the_job_goes_on(stock):
    job = stock("hf jobs run -d -q debian sh -c 'while echo tick; do sleep 0.1; done'")
    assert "tick" in stock(f"hf jobs logs {job}; hf jobs cancel {job}")
