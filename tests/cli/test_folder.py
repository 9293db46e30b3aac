"""What a command may replace in its output folder."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import conceptlens as cl
from conceptlens.cli.folder import RECORD_FILE, output_folder
from conceptlens.readers.weights import save_weights

MODEL = """
from pathlib import Path

def build():
    Path("built").touch()
    return lambda texts: [[0.0, 6.0 * ("offer" in text) - 3] for text in texts]
"""
AUDIT = "audit", "model.py:build", "--out", "out", "--inputs"
EXPLAIN = "explain", "model.py:build", "--text", "an offer", "--out", "out"
GAME = cl.harsanyi([0, 0, 0, 3], players=["a", "b"])
NAMES = ["result.conceptlens", "report.html", "weights.safetensors"]


@pytest.fixture(autouse=True)
def files(command):
    Path("model.py").write_text(MODEL)
    rows = "".join(f"letter {k}{' offer' * (k % 2)},{k % 2}\n" for k in range(24))
    Path("mail.csv").write_text(f"text,label\n{rows}")


def contents(folder="out"):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


def assert_refused(command, arguments, cause):
    before = contents()
    Path("built").unlink(missing_ok=True)
    run = command(*arguments)
    assert run.status == 2 and cause in run.err and "another --out" in run.err
    assert contents() == before and not Path("built").exists()


def write(exports=None):
    with output_folder("repair", Path("out"), NAMES) as folder:
        folder.keep({"result.conceptlens": GAME}, exports)


def weights(folder):
    (folder / "weights.safetensors").write_text("weights")


def test_no_other_command_replaces_an_audit(command):
    assert command(*AUDIT, "mail.csv").status == 0
    cl.save(GAME, "game.conceptlens")
    for other in (
        EXPLAIN,
        ("demo", "--out", "out"),
        ("report", "game.conceptlens", "--out", "out"),
        ("study", "model.py:build", "--images", "photos", "--out", "out"),
    ):
        assert_refused(command, other, "replace the audit")


def test_an_audit_gives_way_only_to_one_of_the_same_inputs(command, tmp_path):
    assert command(*AUDIT, "mail.csv").status == 0
    assert command(*AUDIT, tmp_path / "mail.csv", "--seed", 1).status == 0
    assert cl.load("out/result.conceptlens").seed == 1
    shutil.copy("mail.csv", "other.csv")
    assert_refused(command, (*AUDIT, "other.csv"), "made from other inputs")
    assert_refused(command, (*AUDIT, "out/affected.csv"), "one of its inputs")
    with Path("out/concepts.csv").open("a") as file:
        file.write("my remarks")
    assert_refused(command, (*AUDIT, "mail.csv"), "concepts.csv, which has been changed")


@pytest.mark.parametrize("name", ["report.html", "result.conceptlens", "affected.csv", RECORD_FILE])
def test_a_file_of_the_users_stays(command, name):
    Path("out").mkdir()
    Path("out", name).write_text("mine")
    assert_refused(command, (*AUDIT, "mail.csv"), name)


@pytest.mark.parametrize("given", ["out/weights.safetensors", "link.pt", "link.pt:ema"])
def test_repair_keeps_the_weights_that_it_is_given(command, given):
    write(weights)
    Path("link.pt").symlink_to("out/weights.safetensors")
    repair = "repair", "model.py:build", "--inputs", "mail.csv", "--out", "out"
    assert_refused(command, (*repair, "--weights", given), "one of its inputs")


def test_a_run_can_be_repeated_into_the_folder_of_its_inputs(command):
    for k in range(24):
        Path(f"out/{k % 2}").mkdir(parents=True, exist_ok=True)
        Path(f"out/{k % 2}/{k}.txt").write_text(f"letter {k}{' offer' * (k % 2)}")
    assert [command(*AUDIT, "out").status for _ in range(2)] == [0, 0]


def test_saved_concepts_are_an_input_also_by_their_folder(command):
    with output_folder("discover", Path("out"), NAMES) as folder:
        folder.keep({"result.conceptlens": GAME})
    discover = "discover", "model.py:build", "--inputs", "mail.csv", "--out", "out"
    assert_refused(command, (*discover, "--concepts", "out"), "one of its inputs")


def test_a_report_is_made_again_beside_its_result(command):
    assert command(*AUDIT, "mail.csv").status == 0
    before = contents()
    assert command("report", "out", "--out", "out").status == 0
    Path("out/report.html").unlink()
    assert command("report", "out", "--out", "out").status == 0
    assert contents() == before


def test_a_rerun_removes_its_own_stale_files_and_no_others():
    write(weights)
    Path("out/notes.txt").write_text("mine")
    record = json.loads(Path("out", RECORD_FILE).read_text())
    Path("outside").write_text("weights")
    record["files"]["../outside"] = record["files"]["weights.safetensors"]
    Path("out", RECORD_FILE).write_text(json.dumps(record))
    write()
    assert contents().keys() == {"result.conceptlens", "report.html", "notes.txt", RECORD_FILE}
    assert Path("outside").exists()


def test_a_full_disk_leaves_nothing():
    def full(folder):
        weights(folder)
        raise OSError(28, "No space")

    with pytest.raises(cl.ConceptLensError, match=r"Cannot write out: No space"):
        write(full)
    assert not Path("out").exists()


def test_weights_that_cannot_be_written_leave_nothing():
    def unwritable(folder):
        save_weights(torch.nn.Linear(1, 1), folder / "absent" / "weights.safetensors", None)

    with pytest.raises(cl.ConceptLensError, match="Cannot write out"):
        write(unwritable)
    assert not Path("out").exists()


def test_a_file_that_appears_during_the_run_stays_and_so_does_the_work():
    with pytest.raises(cl.ConceptLensError, match="changed during the run"):
        write(lambda _: Path("out/report.html").write_text("theirs"))
    assert Path("out/report.html").read_text() == "theirs"
    (kept,) = Path("out").glob("repair-*/result.conceptlens")
    assert cl.load(kept)["a", "b"] == 3


def test_the_work_is_kept_if_its_report_cannot_be_drawn(monkeypatch):
    def exhausted(*results):
        raise MemoryError

    monkeypatch.setattr(cl, "report", exhausted)
    with pytest.raises(MemoryError):
        write(weights)
    assert contents().keys() == {"result.conceptlens", "weights.safetensors", RECORD_FILE}
