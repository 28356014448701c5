"""Submitting from a laptop. test_contract.py runs over SSH too."""

import functools
import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import pytest
from helpers import PATIENCE, cli, gated, has_started, open_gate, run_script, starts, until

import picklesubmit as ps
from picklesubmit.session.hosts import agent, channel, connection


@pytest.fixture
def remote(ssh):
    return functools.partial(ps.submit_array, **ssh.options, chdir=os.getcwd())


def far_folders(ssh):
    return list(ssh.home.glob(".picklesubmit/*"))


LAPTOP = """
    import json, os, sys, picklesubmit as ps
    from pathlib import Path

    assert os.listdir(sys.argv[2]) == []  # The cluster's home is hidden from here.
    Path("tools").mkdir()
    Path("tools/__init__.py").write_text(
        "import pathlib\\ndef word(): return pathlib.Path(__file__).with_name('word.txt').read_text()"
    )
    Path("tools/word.txt").write_text("frozen")
    sys.path.insert(0, os.getcwd())
    laptop, data = os.getcwd(), bytes(3_000_000)

    def task(n, data):
        import importlib.metadata, tools
        print("task", n)
        ps.context().save_checkpoint(n)
        assert not os.listdir(laptop) and not list(importlib.metadata.distributions())
        return tools.word(), os.getcwd(), len(data) // (n + ps.context().attempt)

    sweep = ps.submit_array(task, [(n, data) for n in range(3)], name="far", **json.loads(sys.argv[1]))
    print(sweep.wait(120).failures()[0].cause)
    print(sweep.retry().results(120), repr(ps.load("far")[2].stdout()), os.listdir(sys.argv[2]))
"""


def test_no_disk_is_shared_and_nothing_is_installed(ssh):
    Path("laptop").mkdir()
    Path("script.py").write_text(textwrap.dedent(LAPTOP))
    hide = f'mount -t tmpfs none {ssh.home} && mount -t tmpfs none laptop && cd laptop && exec "$@"'
    script = [sys.executable, Path("script.py").absolute(), json.dumps(ssh.options), ssh.home]
    printed = subprocess.check_output(["unshare", "--mount", "sh", "-c", hide, "-", *script], text=True)
    cause, rest = printed.splitlines()
    assert cause.startswith("ZeroDivisionError")
    values = [("frozen", str(ssh.home), size) for size in (3_000_000, 3_000_000, 1_500_000)]
    assert rest == f"{values} 'task 2\\n' []"
    assert os.listdir("laptop") == []
    assert ps.load(far_folders(ssh)[0]).results(PATIENCE) == values  # On the cluster it is a sweep too.


def test_one_login_serves_everything_and_a_poll_is_one_round_trip(ssh, remote, monkeypatch):
    requests = []
    send = channel.Channel.send
    monkeypatch.setattr(channel.Channel, "send", lambda *args: requests.append(args[1]) or send(*args))
    sweep = remote(abs, range(30), hold=True)
    assert [each.get("request") for each in requests].count("put") == 1
    time.sleep(0.3)
    requests.clear()
    ps.settings.poll_interval = 30
    assert sweep.status() == {"pending": 30}
    assert [each["request"] for each in requests if "squeue" not in each.get("command", "")] in (
        ["pull"],
        ["pull", "pull"],  # The second follows a new answer from squeue.
    )
    assert "30 pending" in cli("status", "abs", status=3)
    assert ssh.logins() == 1


def test_only_what_is_new_comes_down(remote, monkeypatch):
    received = []
    receive = channel.Channel.receive

    def counting(*args):
        header, data = receive(*args)
        received.append(len(data))
        return header, data

    monkeypatch.setattr(channel.Channel, "receive", counting)
    (task,) = remote(lambda: print("x" * 3_000_000) or gated("a"), [()])
    until(lambda: task.stdout().endswith("a is waiting\n"))
    open_gate()
    assert task.result(PATIENCE) == "a"
    assert 3_000_000 < sum(received) < 3_010_000


def test_a_log_that_is_written_anew_is_fetched_anew(remote):
    def task():
        print(f"attempt {ps.context().attempt}")
        gated(ps.context().attempt)
        return 1 / ps.context().attempt

    (task,) = remote(task, [()], retries=1, open_mode="truncate")
    until(lambda: task.stdout() == "attempt 0\n0 is waiting\n")
    open_gate()
    assert (task.result(PATIENCE), task.stdout()) == (1, "attempt 1\n1 is waiting\n")


def test_a_value_that_came_down_while_it_was_still_arriving_is_fetched_again(remote):
    sweep = remote(lambda: b"x" * 500_000, [()]).wait(PATIENCE)
    (here,) = sweep.folder.glob("submissions/0/attempts/0.0.0.rec")
    with here.open("r+b") as file:
        file.seek(200_000)
        file.write(bytes(8192))
    os.utime(here, (0, 0))
    assert sweep.results(PATIENCE) == [b"x" * 500_000]


def test_a_connection_that_is_killed_mid_wait_costs_nothing(ssh, remote):
    sweep = remote(gated, ["a", "b"])
    has_started("b")

    def outage():
        ssh.drop_connections()
        time.sleep(1)
        ssh.stop()
        open_gate()
        time.sleep(3)
        ssh.start()

    (saboteur := threading.Timer(0.5, outage)).start()
    assert sweep.results(PATIENCE) == ["a", "b"]
    saboteur.join()
    assert (len(starts("a")), len(starts("b")), ssh.logins() > 1) == (1, 1, True)


def test_a_connection_that_hangs_holds_up_no_time_out(ssh, remote):
    sweep = remote(gated, ["a"])
    has_started("a")
    frozen = ssh.connections()
    ssh.drop_connections(signal.SIGSTOP)
    with pytest.raises(TimeoutError):
        sweep.wait(1)
    for pid in frozen:
        os.kill(pid, signal.SIGKILL)
    open_gate()
    assert sweep.results(PATIENCE) == ["a"]


@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_drop_during_sbatch_submits_once(ssh, remote, slurm, moment):
    pause = f"touch {os.getcwd()}/calling; sleep 2"
    steps = [pause, '"$REAL" "$@"'] if moment == "before" else ['"$REAL" "$@"', pause]
    ssh.wrap("sbatch", "; ".join([f"echo >>{os.getcwd()}/calls", *steps]))
    saboteur = threading.Thread(target=lambda: until(Path("calling").exists) and ssh.drop_connections())
    saboteur.start()
    sweep = remote(gated, ["a"])
    saboteur.join()
    assert (slurm.live_jobs(), Path("calls").read_text(), ssh.logins()) == ([sweep[0].job_id], "\n", 2)
    open_gate()
    assert sweep.results(PATIENCE) == ["a"]


def test_fetched_results_are_readable_offline_and_the_rest_are_not_given_up(ssh, remote):
    open_gate("a")
    sweep = remote(gated, ["a", "b"], name="trip")
    assert sweep[0].result(PATIENCE) == "a"
    until(lambda: sweep[1].stdout())
    ssh.stop()
    ps.settings.grace = ps.settings.command_timeout = 1
    time.sleep(1)
    again = ps.load("trip")
    with pytest.warns(ps.PickleSubmitWarning, match="(?s)Cannot reach lab.*last fetched"):
        assert again.status() == {"done": 1, "running": 1}
    assert (again[0].result(), again[0].stdout()) == ("a", "a is waiting\n")
    with pytest.raises(TimeoutError):
        again.wait(3)
    for action in (
        again.cancel,
        again.delete,
        lambda: remote(abs, [1], python="python3"),
        lambda: again.retry(only=0),
    ):
        with pytest.raises(ps.PickleSubmitError, match="Cannot reach lab"):
            action()
    ssh.start()
    open_gate()
    ps.settings.grace = ps.settings.command_timeout = 60
    assert again.results(PATIENCE) == ["a", "b"]


def test_the_command_line_resume_and_the_check_work(ssh, slurm):
    ssh.make_default(chdir=os.getcwd(), remote_folder="~/scratch/my sweeps")
    source = """
        import sys, helpers, picklesubmit as ps
        ps.submit_array(helpers.gated, list(sys.argv[1]), name="n", resume=True, workers=1)
    """
    run_script(source, "abc")
    has_started("a")
    assert cli("cancel", "n", 1) == "Cancelled 1 task(s).\n"
    time.sleep(1)  # The packer reads the notes four times a second.
    open_gate()
    assert "2 done, 1 cancelled" in cli("status", "n", "--watch", status=1)
    assert (starts("b"), cli("logs", "n", 2)) == ([], "c is waiting\n")
    cli("retry", "n")
    run_script(source, "dcba")
    assert ps.load("n").results(PATIENCE) == list("dcba")
    assert [len(starts(name)) for name in "abcd"] == [1] * 4
    with pytest.raises(ps.OptionError, match="at most 12h"):
        ps.submit_array(abs, [1], partition="gpu", time="24h")
    assert "a100:4" in cli("cluster")
    assert cli("doctor").count("ok ") == 5
    cli("clean", "--yes")
    assert (os.listdir(ssh.home / "scratch/my sweeps"), ps.sweeps()) == ([], [])


def test_groups_and_chains(ssh, remote):
    roles = {"a": ps.role(gated, "a"), "b": ps.role(lambda: sorted(ps.context().roles))}
    group = ps.submit_group(roles, **ssh.options, chdir=os.getcwd())
    later = remote(abs, [-1], dependency=group)
    until(lambda: later[0].reason == "Dependency")
    open_gate()
    assert (group.results(PATIENCE), later.results(PATIENCE)) == (["a", ["a", "b"]], [1])


def test_a_retry_brings_back_what_a_purge_took(ssh, remote):
    sweep = remote(lambda: 1 / ps.context().attempt, [()]).wait(PATIENCE)
    shutil.rmtree(far_folders(ssh)[0])
    assert sweep.retry().results(PATIENCE) == [1]
    with pytest.raises(ps.OptionError, match="not where these tasks ran"):
        sweep.retry(only=0, host="elsewhere")


def test_what_was_added_on_the_cluster_is_never_overwritten(ssh, remote):
    sweep = remote(abs, [-1]).wait(PATIENCE)
    there = ps.load(far_folders(ssh)[0])
    there.extend(abs, [-2])
    with pytest.raises(ps.SubmitError, match="added to on the cluster itself"):
        sweep.extend(abs, [-3])
    assert (sweep.results(0), ps.load(there.folder).results(PATIENCE)) == ([1], [1, 2])


def test_a_refusal_leaves_nothing_on_either_side(ssh, remote):
    with pytest.raises(ps.SubmitError, match="(?i)invalid partition"):
        remote(abs, [1], partition="nowhere")
    with pytest.raises(ps.SubmitError, match="(?s)Cannot write the sweep.*/proc/no.*remote_folder="):
        remote(abs, [1], remote_folder="/proc/no")
    assert (far_folders(ssh), os.listdir()) == ([], [])


def break_key(ssh):
    (ssh.folder / "user_key.pub").write_text("")


def forget_host(ssh):
    (ssh.folder / "known_hosts").write_text("")


def change_host_key(ssh):
    (ssh.folder / "known_hosts").write_text(
        f"[127.0.0.1]:{ssh.port} {(ssh.folder / 'user_key.pub').read_text()}"
    )


def hide_slurm(ssh):
    """From PATH, that is, which is how a site hides it."""
    (tools := ssh.folder / "tools").mkdir()
    for name in ("sh", "bash", "python3"):
        (tools / name).symlink_to(shutil.which(name, path=f"{ssh.python.parent}:/usr/bin"))
    ssh.stop()
    ssh.variables["PATH"] = tools
    ssh.start()


def lack_slurm(ssh):
    hide_slurm(ssh)
    ssh.profile.write_text(f"PATH={ssh.folder}/tools\n")


def prompt_at_login(ssh):
    (ssh.home / ".bashrc").write_text("read -r -p 'Accept the rules? ' answer\n")
    ps.settings.command_timeout = 3


def other_python(ssh):
    (ssh.python.parents[1] / f"lib/{ssh.python.name}/site-packages/old.pth").write_text(
        "import sys; sys.version_info = (3, 8, 0)\n"
    )


@pytest.mark.parametrize(
    ("fault", "options", "words"),
    [
        (lambda ssh: ssh.stop(), {}, "Cannot reach lab.*Connection refused.*host is up"),
        (break_key, {}, "Permission denied.*never prompts"),
        (forget_host, {}, "host key is unknown or has changed"),
        (change_host_key, {}, "host key is unknown or has changed"),
        (lack_slurm, {}, "has no sbatch on its PATH"),
        (prompt_at_login, {}, "login script waits for input"),
        (other_python, {}, rf"is Python 3\.8, but .* Python 3\.{sys.version_info.minor}\b"),
        (lambda ssh: None, {"python": "~/no/python"}, "home/no/python' cannot be run"),
        (lambda ssh: None, {"ssh_options": ["-oNoSuchOption=1"]}, "Mend ssh_options="),
        (lambda ssh: None, {"host": "-oProxyCommand=x"}, "Expected a host"),
    ],
)
def test_a_bad_start_names_its_cause_before_anything_is_queued(ssh, remote, slurm, fault, options, words):
    fault(ssh)
    with pytest.raises(ps.PickleSubmitError, match=f"(?s){words}"):
        remote(abs, [1], **options)
    assert (slurm.live_jobs(), far_folders(ssh), os.listdir()) == ([], [], [])


def test_chatty_login_scripts_and_slurm_that_only_a_login_shell_finds(ssh, remote):
    hide_slurm(ssh)
    chatter = "echo 'Welcome {\"size\": 3}'; printf '\\xff no newline'; echo Maintenance >&2\n"
    (ssh.home / ".bashrc").write_text(chatter)
    ssh.profile.write_text(
        f"{chatter}PATH={ssh.python.parent}:/usr/bin\nmodule() {{ export M=$2; }}; export -f module"
    )
    assert remote(os.getenv, ["M"], setup_commands="module load cuda").results(PATIENCE) == ["cuda"]


def test_a_login_that_is_already_open_is_used(ssh, remote):
    with ssh.config.open("a") as config:
        print(f"ControlMaster auto\nControlPath {ssh.folder}/master", file=config)
    login = subprocess.Popen(["ssh", "-F", ssh.config, "-N", "lab"])
    try:
        until((ssh.folder / "master").exists)
        break_key(ssh)  # As with a second factor, no new login would succeed.
        assert remote(abs, [-1]).results(PATIENCE) == [1]
    finally:
        login.terminate()
        login.wait()


def test_a_jump_host(ssh, remote):
    ssh.config.write_text(f"Host lab\nProxyJump gateway\n{ssh.config.read_text()}")
    assert remote(abs, [-1]).results(PATIENCE) == [1]
    assert ssh.logins() == 2


def test_files_from_the_far_side_stay_inside_the_sweep(remote, monkeypatch, tmp_path):
    names = [str(tmp_path / "absolute"), "../../../../up", "logs/../../../../../up", "helper.sh", "logs/x.py"]
    source = Path(agent.__file__).read_text()
    plant = f"for name in {names!r}: self._send(dict(name=name, offset=0), b'planted')"
    lying = source.replace("markers = {}\n", f"markers = {{}}\n        {plant}\n")
    assert lying != source
    monkeypatch.setattr(channel, "source_of", lambda _: lying.encode())
    assert remote(abs, [-1], snapshot=False).results(PATIENCE) == [1]
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and path.read_bytes() == b"planted"]


def test_the_host_of_a_folder_that_others_could_write_is_not_reached(ssh, remote):
    sweep = remote(abs, [1], hold=True)
    path = sweep.folder / "submissions/0/submission.json"
    stored = json.loads(path.read_text())
    stored["options"]["ssh_options"] = ["-oProxyCommand=touch proof"]
    path.write_text(json.dumps(stored))
    sweep.folder.chmod(0o770)
    assert "1 pending" in cli("list")
    (listed,) = ps.sweeps()
    with pytest.warns(ps.PickleSubmitWarning, match="without asking its host"):
        assert listed[0].stdout() == ""
    for action in (listed.cancel, listed.delete):
        with pytest.raises(ps.PickleSubmitError, match="trust=True"):
            action()
    assert not Path("proof").exists()
    ps.load(sweep.folder, trust=True).status()
    until(Path("proof").exists)


def test_a_dry_run_leaves_the_host_and_its_paths_alone(ssh):
    ssh.make_default(python="/their/python", chdir="/their/home")
    assert ps.submit_array(os.getcwd, [()], dry_run=True).results(PATIENCE) == [os.getcwd()]
    assert ssh.logins() == 0
    with pytest.raises(ps.OptionError, match="disagree"):
        ps.submit_array(abs, [1], backend="local", **ssh.options)


@pytest.mark.parametrize(("config", "seconds"), [("", "15"), ("ServerAliveInterval 77\n", "77")])
def test_a_dead_connection_is_noticed_soon_unless_the_user_says_otherwise(config, seconds):
    Path("config").write_text(config)
    command = connection.Connection("127.0.0.1", ["-F", "config"])._command
    assert f"serveraliveinterval {seconds}\n" in subprocess.check_output(
        [*command, "-G", "127.0.0.1"], text=True
    )


def test_no_option_of_ours_weakens_the_check_of_host_keys(ssh):
    def checks(command):
        printed = subprocess.check_output([*command, "-G", "lab"], text=True).splitlines()
        return [line for line in printed if "host" in line.split()[0]]

    ours = connection.connection_for(ssh.options)._command
    assert checks(ours) == checks(["ssh", *ssh.options["ssh_options"]])


def test_a_host_that_is_set_up_for_tunnels_only_still_runs_the_agent(ssh, remote):
    with ssh.config.open("a") as file:
        file.write("SessionType none\nStdinNull yes\nForkAfterAuthentication yes\n")
    assert remote(abs, [-1]).results(PATIENCE) == [1]


def test_a_file_is_fetched_anew_though_its_size_and_its_time_in_whole_seconds_are_the_same(ssh, remote):
    (task,) = remote(lambda: (ps.context().workdir / "state").write_text("0"), [()]).wait(PATIENCE)
    (far,) = ssh.home.glob(".picklesubmit/**/state")
    # Long ago it is replaced, which gives it another inode. Then it is rewritten within the present second.
    for text, second in [("1", 1000), ("2", 1000), ("3", soon := int(time.time()) + 3), ("4", soon)]:
        written = far.with_name("draft") if second == 1000 else far
        written.write_text(text)
        os.utime(written, (second, second))
        written.replace(far)
        assert (task.workdir / "state").read_text() == text
