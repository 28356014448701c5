"""Where a sweep came from, and that no secret is stored with that."""

import getpass
import importlib.metadata
import json
import os
import platform
import subprocess
from pathlib import Path

import pytest
from helpers import PATIENCE, cli, run_script

import picklesubmit as ps
from picklesubmit.session.usercode.origin import without_secrets

SCRIPT = """
    import picklesubmit as ps
    options = {"time": "90m", "mem": "1G", "environment": {"MODE": "fast"}}
    ps.submit_array(lambda n: 1 / n, [0], name="s", backend="local", **options).wait()
"""


def git(*words):
    identity = "-c", "user.name=Test", "-c", "user.email=test@example.invalid"
    return subprocess.check_output(["git", *identity, *words], text=True).strip()


def test_it_names_the_commit_the_command_and_the_nodes_versions(monkeypatch):
    secret = os.urandom(8).hex()
    monkeypatch.setenv("INHERITED", secret)
    git("init", "-q")
    git("remote", "add", "origin", f"https://me:{secret}@example.invalid/lab/project.git")
    Path("tracked").write_text("1")
    git("add", "tracked")
    git("commit", "-qm", "first")
    first = git("rev-parse", "HEAD")
    run_script(SCRIPT, "--lr", "0.1", "--api-key", "abc", "db.password=a b&c")
    Path("tracked").write_text("2")
    (sweep := ps.load("s")).retry().wait(PATIENCE).retry(lambda n: n).wait(PATIENCE)

    submitted, retried, mended = json.loads(json.dumps(sweep.provenance))
    assert submitted["command"][1:] == ["--lr", "0.1", "--api-key", "***", "db.password=***"]
    assert (submitted["user"], submitted["directory"]) == (getpass.getuser(), str(Path.cwd()))
    assert [submitted["git"][name] for name in ("commit", "dirty", "remote")] == [
        first,
        False,
        "https://example.invalid/lab/project.git",
    ]
    assert [submitted["options"][name] for name in ("time", "mem", "environment")] == [
        "1h30m",
        "1G",
        {"MODE": "***"},
    ]
    assert submitted["python"] == platform.python_version()
    assert submitted["packages"]["pytest-xdist"] == importlib.metadata.version("pytest-xdist")
    assert (retried["git"], retried["code_from"]) == (submitted["git"], 0)
    assert json.loads(cli("show", "s", "--json"))[2] == mended
    assert f"commit {first}, of https://example.invalid" in cli("show", "s")
    stored = b"".join(path.read_bytes() for path in sweep.folder.rglob("*") if path.is_file())
    assert secret.encode() not in stored

    run_script(SCRIPT)
    assert ps.load("s").provenance[0]["git"]["dirty"] is True


def test_the_versions_are_those_of_the_node_and_unknown_until_a_task_starts(ssh):
    assert ps.submit_array(abs, [1], hold=True, **ssh.options).provenance[0]["packages"] is None
    sweep = ps.submit_array(lambda: __import__("platform").python_version(), [()], **ssh.options)
    (version,), (own,) = sweep.results(PATIENCE), sweep.provenance
    assert (own["python"], "pytest" in own["packages"]) == (version, False)


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        (
            ["--token=abc", "wandb.api_key=abc", "--password", "a b"],
            ["--token=***", "wandb.api_key=***", "--password", "***"],
        ),
        ("export HF_TOKEN='a b'; tool --secret abc -v", "export HF_TOKEN=***; tool --secret *** -v"),
        ("postgres://me:p@ss@db/runs?apikey=abc&x=1", "postgres://db/runs?apikey=***&x=1"),
        ("curl -H 'Authorization: Bearer abc", "curl -H 'Authorization: Bearer ***"),
        ("tool 0123456789; wandb login abc", "tool ***; wandb login ***"),
        (
            "export ANY=1; PGPASSWORD=a SECRET_KEY_BASE=b HF_TOKEN_2=c",
            "export ANY=***; PGPASSWORD=*** SECRET_KEY_BASE=*** HF_TOKEN_2=***",
        ),
        (["--accessToken", "abc", "X-Auth: Bearer abc"], ["--accessToken", "***", "X-Auth: Bearer ***"]),
        ("postgres://me:a/b@db/runs https://host/repo@v1", "postgres://db/runs https://host/repo@v1"),
        (["--max-tokens", "9", "--tokenizer=gpt", "monkey=1", "git@host:a.git"], None),
    ],
)
def test_what_looks_like_a_secret_is_hidden(monkeypatch, given, shown):
    monkeypatch.setenv("WANDB_API_KEY", "0123456789")
    assert without_secrets(given) == (shown or given)
