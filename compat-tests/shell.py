"""A user with `sbx` and `hf` on their PATH, and a home of their own."""

import json
import subprocess
import sys
import time
from pathlib import Path

REPO = Path(__file__).parent.parent
SBX = REPO / "target/debug/sbx"
SERVER = REPO / "target/static/sbx-server"


class Shell:
    def __init__(self, home):
        self.home = home
        self.env = {
            "HOME": str(home),
            "PATH": f"{SBX.parent}:{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin",
            "HF_ENDPOINT": "http://127.0.0.1:1",
            "HF_HUB_DISABLE_UPDATE_CHECK": "1",
        }

    def start(self, script, **env):
        return subprocess.Popen(
            ["bash", "-euo", "pipefail", "-c", script],
            cwd=self.home,
            env=self.env | env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, script, **env):
        process = self.start(script, **env)
        stdout, stderr = process.communicate(timeout=120)
        return subprocess.CompletedProcess(script, process.returncode, stdout, stderr)

    def __call__(self, script, **env):
        """The trimmed output of a script that must succeed."""
        done = self.run(script, **env)
        assert done.returncode == 0, done
        return done.stdout.strip()

    def json(self, script, **env):
        return json.loads(self(script, **env))

    def error(self, script, **env):
        """What a script that must fail says."""
        done = self.run(script, **env)
        assert done.returncode != 0, done
        return done.stderr

    def evaluate(self, command):
        """Keeps the variables that `eval "$(command)"` leaves."""
        variables = self(f'code=$({command}); eval "$code"; env -0').split("\0")
        self.env = dict(pair.split("=", 1) for pair in variables if pair)
        for name in ["_", "SHLVL", "PWD"]:
            self.env.pop(name, None)

    def backend(self):
        return json.loads((self.home / ".local/state/sbx/backend.json").read_text())


def eventually(happened):
    """Waits for something that must happen. The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + 30
    while not (outcome := happened()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return outcome
