"""The examples of `sbx-client`, as a user runs them."""

from shell import REPO

EXAMPLES = REPO / "target/debug/examples"


def test_the_rollouts_are_scored_and_leave_nothing(sh):
    assert sh(f"{EXAMPLES}/rollouts 8") == "passed: 2\nfailed: 4\ntimed out: 2"
    assert sh("sbx ls -q; sbx pool ls -q") == ""


def test_the_agent_fixes_the_project_and_leaves_nothing(sh):
    said = sh(f"{EXAMPLES}/agent")
    assert "AssertionError" in said
    assert said.endswith("After 4 steps: def mean(xs): return sum(xs) / len(xs)")
    assert sh("sbx ls -q") == ""
