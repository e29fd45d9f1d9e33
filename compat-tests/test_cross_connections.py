"""Each client on what the other started. Ours comes both ways: directly, and over TLS as `hf`."""

import pytest
from huggingface_hub import Sandbox, SandboxPool
from huggingface_hub.errors import SandboxError


@pytest.fixture(params=["local", "hf"])
def sbx(request, stock):
    def run(arguments):
        return stock(f"sbx --backend {request.param} {arguments}")

    run.server = "--server official" if request.param == "hf" else ""
    return run


def test_ours_uses_a_stock_sandbox(sbx):
    with Sandbox.create() as sandbox:
        sandbox.files.write("/note", "stock")
        assert sbx("ls -q") == sandbox.id
        assert sbx(f"exec local/{sandbox.id} -- cat /note") == "stock"
        assert sbx(f"cp local/{sandbox.id}:/note -") == "stock"


def test_ours_joins_grows_and_deletes_a_stock_pool(sbx):
    pool = SandboxPool(sandboxes_per_host=2)
    theirs = pool.create(env={"BY": "stock"})
    assert sbx("pool ls -q") == pool.name
    assert sbx(f"exec {theirs.id} -- printenv BY") == "stock"
    ours = sbx(f"create -q --pool {pool.name} -e BY=sbx")
    assert ours.startswith(f"{theirs.host_id}.")
    assert Sandbox.connect(ours).run("printenv BY").stdout == "sbx\n"
    assert not sbx(f"create -q --pool {pool.name}").startswith(theirs.host_id)
    assert "2 host(s)" in sbx(f"pool delete -y {pool.name}")


def test_stock_uses_our_dedicated_sandbox(sbx):
    sandbox = Sandbox.connect(sbx(f"create -q -e BY=sbx {sbx.server}"))
    assert sandbox.run("printenv BY").stdout == "sbx\n"
    sandbox.kill()
    assert sbx("ls -q") == ""


def test_stock_does_not_adopt_our_hosts(sbx):
    with pytest.raises(SandboxError, match="does not run the sandbox bootstrap command"):
        SandboxPool.connect(sbx(f"pool create -q {sbx.server}"))
