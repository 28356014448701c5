"""The .sh files spell out the names of files and variables, which must be those of picklerunner/format/."""

import re
from pathlib import Path

from helpers import REPOSITORY

from picklesubmit.picklerunner.format import protocol
from picklesubmit.picklerunner.format.layout import SubmissionFolder

FILES = sorted(REPOSITORY.glob("picklesubmit/_script/*/*.sh"))
BASH = re.sub(r"(?m)(^|\s)# .*", "", "".join(path.read_text() for path in FILES))
FOLDER = SubmissionFolder(Path())


def test_paths_in_a_submissions_folder():
    text = re.sub(
        r"\$\{[^}]*\}|\$\w+", "*", re.sub(r"\$(\w*folder|submission|\{role_folders\S*\})/", "@", BASH)
    )
    used = set(re.findall(r"@([a-z][^\s;)]*)", text.replace('"', "")))
    known = [
        *(FOLDER.launch_script, FOLDER.keeper_script, FOLDER.all_queued, FOLDER.deadline("*")),
        *(FOLDER.attempts, FOLDER.attempts / "*", FOLDER.marker("*", "*"), FOLDER.marker("*", 0)),
        *(FOLDER.outcomes("*", "*", "*"), FOLDER.outcomes("*", "*", 0), FOLDER.end_flag("*", "*")),
        *(FOLDER.nodes, FOLDER.bad_node("*"), FOLDER.halted, FOLDER.stranded, FOLDER.claims, FOLDER.drained),
        *(FOLDER.job_log("*"), FOLDER.job_log("*+*"), FOLDER.stdout("*", "*").with_suffix(".*")),
    ]
    assert used == set(map(str, known))


def test_names_that_are_put_together_or_taken_apart():
    before, after = FOLDER.bad_node("*").name.split("*")
    pieces = [
        f"${{note##*/{before}}}",
        f"${{note%{after}}}",
        FOLDER.marker('"$prefix"', "*").name,
        "/" + FOLDER.success_count("*", "", "").name.rstrip("."),
        FOLDER.success_count("$other", "[0-9]+", "needed").name.replace(".", r"\."),
        *(f"picklesubmit_prepare_log {log(0, 0).suffix[1:]} " for log in (FOLDER.stdout, FOLDER.stderr)),
    ]
    assert [piece for piece in pieces if piece not in BASH] == []


def test_environment_variables():
    known = {value for name, value in vars(protocol).items() if name.endswith(("_VARIABLE", "_PREFIX"))}
    # The last is known only to the local back end, whose tests cover it.
    assert set(re.findall(r"PICKLESUBMIT_\w+", BASH)) - known == {"PICKLESUBMIT_DYLD_"}


def test_endings():
    used = set(re.findall(r'(?:end_as|requeue_as|attempts_that_ended) "?([a-z-]+)', BASH))
    assert used | {"continue"} == {ending.value for ending in protocol.Ending}
