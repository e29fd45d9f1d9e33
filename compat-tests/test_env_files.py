"""`--env-file` and `--secrets-file`, with files as people save them."""

import json

import pytest

FILE = """\
# A comment
export PLAIN=one two  # and another

SPACED = 'it is # not $PLAIN'
QUOTED="a \\"b\\"\\nc"
LINES="first
second"
PASSWORD=pa$$w#rd
EMPTY=
WORD=雪
"""
VALUES = {
    "PLAIN": "one two",
    "SPACED": "it is # not $PLAIN",
    "QUOTED": 'a "b"\nc',
    "LINES": "first\nsecond",
    "PASSWORD": "pa$$w#rd",
    "EMPTY": "",
    "WORD": "雪",
}
SHOW = "python3 -c 'import json, os; print(json.dumps(dict(os.environ)))'"


@pytest.mark.parametrize(
    "saved",
    [FILE, FILE.rstrip(), "\ufeff" + FILE, "\ufeff" + FILE.replace("\n", "\r\n")],
    ids=["clean", "no final newline", "bom", "bom and crlf"],
)
def test_it_reads_the_same_however_it_was_saved(sh, saved):
    (sh.home / ".env").write_bytes(saved.encode())
    for script in [
        f"sbx run --env-file .env -- {SHOW}",
        f"sbx run --secrets-file .env -- {SHOW}",
        f"sbx exec $(sbx create -q --env-file .env) -- {SHOW}",
    ]:
        seen = json.loads(sh(script))
        assert {name: seen.get(name) for name in VALUES} == VALUES


def test_later_files_and_flags_override(sh):
    sh("printf 'A=1\\nB=1\\nC=1' >first; printf 'B=2\\nC=2' >second")
    assert sh("sbx run -e C=3 --env-file first --env-file second -- sh -c 'echo $A$B$C'") == "123"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'A=1\nKEY="hush\n', "line 2: unterminated"),
        (b"A=1\n\nhush\n", "line 3: expected `=`"),
        ("KEY=hush\n".encode("utf-16"), "UTF-8"),
        (b"KEY=hush\n" * 200_000, "larger than"),
    ],
    ids=["open quote", "no equals sign", "utf-16", "huge"],
)
def test_a_bad_file_names_the_cause_and_not_the_secret(sh, content, cause):
    (sh.home / ".env").write_bytes(content)
    said = sh.error("sbx create --secrets-file .env")
    assert cause in said and ".env" in said and "hush" not in said
    assert sh("sbx ls -q") == ""
