"""The archive of `just dist`, unpacked as the README says. A debug build stands in for `sbx`."""

from shell import REPO, SBX, SERVER


def test_it_runs_the_first_command_and_completes(sh):
    sh(f"mkdir built; strip -o built/sbx {SBX}; cp {SERVER} built; cp {SERVER} built/sbx-isolation")
    archive = sh(f"{REPO}/scripts/archive built .")
    sh(f"mkdir -m 700 .local; tar -xf {archive} -C ~/.local --strip-components 1; rm -r built")
    assert sh("stat -c %a .local") == "700"

    sh.env["PATH"] = f"{sh.home}/.local/bin:/usr/bin:/bin"
    readme = (sh.home / ".local/share/doc/sbx/README.md").read_text().splitlines()
    assert sh(next(line for line in readme if line.startswith("sbx "))) == "42"

    complete = """set +u; source .local/share/bash-completion/completions/sbx
        COMP_WORDS=(sbx pool dr) COMP_CWORD=2; _sbx sbx dr pool; echo "${COMPREPLY[@]}" """
    assert sh(complete) == "drain"
    assert sh("head -1 .local/share/zsh/site-functions/_sbx") == "#compdef sbx"
    assert "snapshot" in sh("cat .local/share/fish/vendor_completions.d/sbx.fish")
