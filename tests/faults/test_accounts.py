"""Accounts, QOS and GRES count as this release of Slurm counts them, and an unreadable reply is no answer."""

import json
import os
import pwd
import re
import warnings

import pytest
from cluster import NODES
from helpers import PATIENCE, cli, until

import picklesubmit as ps
from picklesubmit.session.scheduler import discovery


@pytest.fixture(autouse=True)
def unkept(monkeypatch):
    """These tests change what Slurm says, so none may use or leave an earlier answer."""
    monkeypatch.setattr(discovery, "_kept", {})
    monkeypatch.setattr(discovery, "_SECONDS_KEPT", 0)


class Site:
    """Changes the standing cluster, and remembers how to change it back."""

    def __init__(self, cluster):
        self.cluster, self.user = cluster, pwd.getpwuid(os.getuid()).pw_name
        self.undoing = []

    def manage(self, *changes):
        for change in changes:
            words = change.format(user=self.user).split()
            self.cluster.run("sacctmgr", "--immediate", *words)
            if words[0] == "add":
                # A user is removed only from the account that was named.
                which = words[1:4] if words[1] == "user" else words[1:3]
                self.undoing.append(("sacctmgr", "--immediate", "delete", *which))

    def add_partitions(self, **rules):
        for name, rule in rules.items():
            self.cluster.run("scontrol", "create", f"PartitionName={name}", "Nodes=cpu[1-2]", *rule.split())
            self.undoing.append(("scontrol", "delete", f"PartitionName={name}"))

    def undo(self):
        self.cluster.drain_queue()
        for command in reversed(self.undoing):
            self.cluster.run(*command, check=False)

    def is_as_before(self):
        """Accounting keeps an association until it has heard that its jobs have ended."""
        self.undo()
        names = (self.cluster.run("sacctmgr", "-nP", "show", *what) for what in LISTS)
        return set("".join(names).split()) == {"root", "science", "normal", "capped"}


LISTS = (("assoc", "format=account"), ("qos", "format=name"))


@pytest.fixture
def site(slurm):
    yield (site := Site(slurm))
    until(site.is_as_before)


def runs_as(**options):
    names = [f"SLURM_JOB_{name}" for name in ("PARTITION", "ACCOUNT", "QOS")]
    sweep = ps.submit_array(lambda: " ".join(map(os.getenv, names)), [()], **options)
    return sweep[0].result(PATIENCE)


def placed(**options):
    plan = ps.plan(abs, [1], **{"partition": "auto", **options})
    assert not plan.warnings
    return plan.options


def assert_never_starts(cluster, words, reason, **options):
    """We refuse it, and Slurm agrees."""
    with pytest.raises(ps.OptionError, match=words):
        ps.submit_array(abs, [1], **options)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Slurm may give its reason at once.
        job = ps.submit_array(abs, [1], check=False, **options)[0].job_id
    until(lambda: cluster.job(job)["Reason"] == reason)
    cluster.run("scancel", job)


def only(name):
    """Options under which "auto" has no other choice."""
    others = ["cpu", "gpu", "graceful", "urgent", "allows", "denies", "loud"]
    return {"partition": "auto", "disabled_partitions": [each for each in others if each != name]}


def test_letter_case_is_ignored_in_accounts_and_qos(site):
    site.add_partitions(
        allows="AllowQos=Capped", denies="DenyQos=NORMAL,Capped", loud="AllowAccounts=SCIENCE"
    )
    assert runs_as(**only("allows"), account="Science", qos="CAPPED") == "allows science capped"
    assert placed(preferred_qos="Capped")["qos"] == placed(disabled_qos="NORMAL")["qos"] == "capped"
    with pytest.raises(ps.OptionError, match="denies is closed to QOS 'normal'"):
        runs_as(**only("denies"))
    fed = ps.submit_array(abs, range(21), account="SCIENCE", qos="Capped", hold=True)
    assert sum(bool(task.job_id) for task in fed) == 19  # The keeper takes the last of 20 places.
    fed.cancel()
    if site.cluster.release >= (23, 2):
        assert runs_as(**only("loud")) == "loud science normal"
    else:  # There a partition's entry in capitals matches no account.
        with pytest.raises(ps.OptionError, match="loud is closed to account"):
            runs_as(**only("loud"))


def test_a_parent_account_passes_on_its_limits_and_its_access(site, wrap):
    site.manage(
        "add qos roomy GrpTRES=cpu=8",
        "add qos wide MaxTRES=cpu=8",
        "add account faculty GrpTRES=cpu=2",
        "add account institute parent=faculty GrpTRES=cpu=3",
        "add account team parent=institute",
        "add user {user} account=team qos=normal,roomy,wide",
    )
    site.add_partitions(allows="AllowAccounts=faculty", denies="DenyAccounts=faculty")
    is_new = site.cluster.release >= (23, 2)
    big = {"account": "team", "cpus_per_task": 4}
    if site.user == "root" or not is_new:
        words = "cpu=2 a job under account 'faculty'"
        assert_never_starts(site.cluster, words, "AssocGrpCpuLimit", qos="wide", **big)
        above = json.loads(cli("cluster", "--json"))["accounting"]["accounts"]
        assert (above["team"]["parent"], above["faculty"]["max_for_group"]) == ("institute", {"cpu": 2})
    else:  # PrivateData hides the parents' limits.
        assert placed(**big)["partition"] == "cpu"
    assert runs_as(qos="roomy", **big) == "cpu team roomy"

    is_open, is_closed = ("allows", "denies") if is_new else ("denies", "allows")
    assert runs_as(**only(is_open), account="team") == f"{is_open} team normal"
    preferring = {"account": "team", "preferred_partitions": [is_closed, is_open]}
    assert placed(**preferring)["partition"] == is_open
    with pytest.raises(ps.OptionError, match=f"{is_closed} is closed to account 'team'"):
        runs_as(**only(is_closed), account="team")

    wrap("sacctmgr", '[[ $* == *parentname* ]] || exec "$REAL" "$@"')
    assert placed(**preferring)["partition"] == is_open
    assert placed(**big)["partition"] == "cpu"
    # With no way to see the parents, a partition that is sure to be open comes first, and none is ruled out.
    wrap("sacctmgr", '[[ $* == *parentname* || $* == *lineage* ]] || exec "$REAL" "$@"')
    assert placed(**preferring)["partition"] == ("cpu" if is_new else "denies")
    assert placed(**only(is_open), account="team")["partition"] == is_open


def test_an_association_for_the_partition_beats_the_general_one(site):
    site.add_partitions(Long="MaxTime=UNLIMITED")
    site.manage(
        "add account team",
        "add user {user} account=team MaxWall=1:00:00",
        "add user {user} account=team partition=Long MaxWall=10:00:00",
        "add user {user} account=team partition=cpu MaxWall=30",
    )
    assert runs_as(account="team", partition="Long", time="2h") == "Long team normal"
    assert placed(account="team", time="2h")["partition"] == "Long"
    reason = "AssocMaxWallDurationPerJobLimit"
    assert_never_starts(site.cluster, "at most 30m under account 'team'", reason, account="team", time=45)
    # Three partitions tie, but Slurm takes no list of them that spans associations.
    assert runs_as(account="team", partition="auto", time=20) == "cpu team normal"


def test_the_limits_of_a_relative_qos_are_percentages(site):
    if site.cluster.release < (23, 11):
        site.manage("add qos half MaxTRES=mem=50", "modify user {user} set qos+=half")
        with pytest.raises(ps.OptionError, match="mem=50M a job"):
            runs_as(qos="half", mem="1G")
        return
    site.manage(
        "add qos half Flags=Relative MaxTRES=mem=50,cpu=20",
        "add qos part Flags=Relative MaxTRES=cpu=30",
        "modify user {user} set qos+=half",
    )
    site.add_partitions(shared="QOS=part")
    assert runs_as(qos="half", mem="1G", cpus_per_task=3).endswith("half")
    assert runs_as(partition="shared", cpus_per_task=2).startswith("shared")
    reason = "QOSMaxCpuPerJobLimit"
    assert_never_starts(site.cluster, "cpu=3 a job under QOS 'half'", reason, qos="half", cpus_per_task=4)
    assert_never_starts(site.cluster, "cpu=2 a job", reason, partition="shared", cpus_per_task=3)


def test_gres_that_count_bytes(custom_slurm):
    nodes = NODES | {
        "gpu1": "RealMemory=8192 Gres=gpu:v100:2,gpumem:no_consume:32G",
        "gpu2": "RealMemory=8192 Gres=gpu:a100:4,gpumem:no_consume:80G,nvme:100G",
    }
    gres = (
        "NodeName=gpu1 Name=gpu Type=v100 File={folder}/gpu[0-1]\n"
        "NodeName=gpu2 Name=gpu Type=a100 File={folder}/gpu[0-3]\n"
        "NodeName=gpu1 Name=gpumem Count=32G Flags=CountOnly\n"
        "NodeName=gpu2 Name=gpumem Count=80G Flags=CountOnly\n"
        "NodeName=gpu2 Name=nvme Count=100G Flags=CountOnly\n"
    )
    cluster = custom_slurm(nodes=nodes, files={"gres.conf": gres}, GresTypes="gpu,gpumem,nvme")

    def run(**options):
        sweep = ps.submit_array(lambda: ps.context().hostnames, [()], partition="auto", **options)
        assert sweep.results(PATIENCE) == [["gpu2"]]
        return re.sub("gres[:/]", "", cluster.job(sweep[0].job_id)["TresPerNode"])

    assert run(gpu_memory="60G", gres="nvme:107GB") == "gpu:1,nvme:107GB,gpumem:60G"
    assert run(gres="nvme:100gib") == "nvme:100gib"
    for options in ({"gres": "nvme:108GB"}, {"gres": "nvme:101GiB"}, {"gpu_memory": "81G"}):
        with pytest.raises(ps.OptionError, match="No partition fits"):
            run(**options)


@pytest.mark.parametrize(
    ("command", "damage", "sample"),
    [
        ("sinfo", "/a100/s/|/;/g", "gpu;gpu2;"),
        ("sinfo", "/a100/s/|16384|/|16G|/", "|16G|"),
        ("scontrol", "/^PartitionName=gpu/s/ /;/g", "PartitionName=gpu;"),
        ("scontrol", "s/^AccountingStorageType *=/AccountingStorageType:/", "AccountingStorageType:"),
        ("sacctmgr", "/^science|/s/$/|new/", "|new"),
        ("sacctmgr", "/^capped/s/|/ /g", "capped"),
    ],
)
def test_a_row_that_cannot_be_read_refuses_nothing_and_misplaces_nothing(
    slurm, wrap, command, damage, sample
):
    wrap(command, f'echo Welcome; "$REAL" "$@" | sed \'{damage}\'')
    wanted = {"gpus": 4, "time": 20, "account": "science", "qos": "capped", "hold": True}
    with pytest.warns(ps.PickleSubmitWarning, match=f"{command}.*{re.escape(sample)}"):
        sweep = ps.submit_array(abs, [1], partition="gpu", **wanted)
    assert slurm.job(sweep[0].job_id)["Partition"] == "gpu"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if command == "sacctmgr":
            sweep = ps.submit_array(abs, [1], partition="auto", time=20, preferred_partitions="urgent")
            assert slurm.job(sweep[0].job_id)["Partition"] in ("cpu", "graceful", "cpu,graceful")
        else:
            with pytest.raises(ps.SubmitError, match=f"did not describe the cluster: {command}"):
                ps.submit_array(abs, [1], partition="auto", **wanted)


def test_the_chatter_of_a_wrapper_is_harmless(slurm, wrap):
    banner = (
        "+------+\n| gpu | cpu | lab | are | up |\nNOTICE | gpu is slow on Friday | see the wiki\nquota=9|9\n"
    )
    for command in ("sinfo", "scontrol", "sacctmgr"):
        wrap(command, f'printf "{banner}"; "$REAL" "$@" | sed "s/.*/\\x1b[32m&\\x1b[0m/"; echo Goodbye')
    options = placed(gpu_memory="40G", preferred_qos="capped")
    assert (options["partition"], options["constraint"], options["qos"]) == ("gpu", "gpu80g", "capped")
    with pytest.raises(ps.OptionError, match="at most 12h"):
        ps.submit_array(abs, [1], partition="gpu", time="13h")
    assert ps.submit_array(abs, [-1]).results(PATIENCE) == [1]


def test_a_job_that_waits_on_an_accounts_limit_from_the_start_warns(site):
    site.manage("add account small GrpTRES=cpu=1", "add user {user} account=small")
    sweep = ps.submit_array(abs, [1], account="small", cpus_per_task=2, check=False, hold=True)
    site.cluster.run("scontrol", "release", sweep.job_ids[0])
    with pytest.warns(ps.PickleSubmitWarning, match="waits on a limit of its account.*AssocGrpCpuLimit"):
        until(lambda: sweep[0].reason == "AssocGrpCpuLimit")
