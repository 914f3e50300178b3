"""What `prune` and `--force` leave alone, and who may read what the commands write."""

import os
import shutil

import pytest

import shardwright
from shardwright.storage import disk
from tests import damage
from tests.cases import case, snapshot

TRAINER = "ds0.20-z3-bf16-w2-trainer"


@pytest.fixture
def made(tmp_path):
    return damage.make_run(tmp_path / "run", TRAINER, [4, 5, 6, 7])


def mode(path):
    return path.stat().st_mode & 0o777


def whole(run):
    return sorted({file.parents[1].name for file in run.rglob("*optim_states.pt")})


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("accelerate", ["0", "1", "2"]),
        ("accelerate", ["checkpoint_0", "checkpoint_1"]),
        ("lightning", ["KEEP-epoch=0-step=1.ckpt", "epoch=0-step=3.ckpt"]),
        ("lightning", ["epoch=0-step=1-paper.ckpt", "epoch=0-step=3.ckpt"]),
    ],
)
def test_prune_leaves_other_runs_and_chosen_names(tmp_path, source, names):
    for name, stage in zip(names, (2, 3, 2), strict=False):
        case(f"ds0.20-z{stage}-bf16-w2-{source}").copy_to(tmp_path / name)
    assert shardwright.prune(tmp_path, keep=1).changes == ()


def test_a_corrupt_save_does_not_count(made):
    damage.flip_bit(damage.optimizer_file(made[6], 1))
    (made[4] / "README.md").write_text("mine")
    shardwright.prune(made[4].parent, keep=2)
    assert whole(made[4].parent) == ["checkpoint-5", "checkpoint-6", "checkpoint-7"]
    assert os.listdir(made[4]) == ["README.md"]


def test_what_cannot_be_deleted_keeps_its_name_and_stops_nothing(made, monkeypatch):
    (made[4] / "global_step4").chmod(0o555)
    remove = disk.remove

    def refusing(path):
        if (path / "global_step5").exists():
            raise PermissionError(1, "Operation not permitted")
        remove(path)

    monkeypatch.setattr(disk, "remove", refusing)
    result = shardwright.prune(made[4].parent, keep=1)
    assert [each.action for each in result.checkpoints] == ["keep", "keep", "delete", "keep"]
    assert (
        sorted(os.listdir(made[4].parent)) == whole(made[4].parent) == ["checkpoint-4", "checkpoint-5", "checkpoint-7"]
    )


COMMANDS = {
    "export": shardwright.export,
    "gather": shardwright.gather,
    "reshard": lambda *paths, **options: shardwright.reshard(*paths, world_size=1, **options),
    "dcp": lambda *paths, **options: shardwright.reshard(*paths, to="dcp", **options),
}


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_force_replaces_its_own_output_and_no_save(made, tmp_path, command):
    command(made[4], tmp_path / "out")
    command(made[5], tmp_path / "out", force=True)
    assert shardwright.diff(made[5], tmp_path / "out").same
    before = snapshot(made[4].parent)
    for target in (made[7], made[7] / "global_step7", made[7].parent):
        with pytest.raises(shardwright.ShardwrightError):
            command(made[4], target, force=True)
    assert snapshot(made[4].parent) == before


@pytest.mark.parametrize("name", ["gather", "reshard"])
@pytest.mark.parametrize("added", ["global_step4/notes.txt", "chat_template.jinja", "global_step7"])
def test_force_refuses_an_output_that_was_added_to(made, tmp_path, name, added):
    COMMANDS[name](made[4], out := tmp_path / "out")
    shutil.copytree(made[7] / added, out / added) if added == "global_step7" else (out / added).write_text("mine")
    with pytest.raises(shardwright.ShardwrightError, match="holds "):
        COMMANDS[name](made[5], out, force=True)


def test_export_keeps_a_template_and_replaces_no_file_of_a_save(made, tmp_path):
    shardwright.export(made[4], tmp_path / "out")
    (tmp_path / "out/chat_template.jinja").write_text("mine")
    shardwright.export(made[5], tmp_path / "out", force=True)
    assert (tmp_path / "out/chat_template.jinja").read_text() == "mine"
    for file in (made[7] / "scheduler.pt", made[7] / "global_step7/mine.pt"):
        file.touch()
        with pytest.raises(shardwright.ShardwrightError, match="a file of a checkpoint"):
            shardwright.export(made[4], file, force=True)


@pytest.mark.parametrize(
    ("name", "old"), [("x.safetensors", 0o600), ("x.pt", 0o664), ("out/model.safetensors", 0o640), ("out", 0o700)]
)
def test_what_is_replaced_keeps_its_mode(made, tmp_path, name, old):
    out = tmp_path / name.partition("/")[0]
    shardwright.export(made[4], out)
    (tmp_path / name).chmod(old)
    shardwright.export(made[4], out, force=True)
    assert mode(tmp_path / name) == old


@pytest.mark.parametrize("name", ["gather", "reshard"])
def test_a_copy_is_no_more_readable_than_its_source(made, tmp_path, name):
    (made[4] / "private").mkdir(0o700)
    for file in ("key.json", "private/key.json"):
        (made[4] / file).write_text("key")
    (made[4] / "key.json").chmod(0o640)
    COMMANDS[name](made[4], out := tmp_path / "out")
    assert not mode(out / "key.json") & 0o007
    assert not mode(out / "private/key.json") & 0o077
    assert mode(out / "scheduler.pt") == mode(made[4] / "scheduler.pt")


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_private_shards_give_private_weights(made, tmp_path, command):
    for file in (made[4] / "global_step4").iterdir():
        file.chmod(0o600)
    command(made[4], tmp_path / "out")
    assert (
        mode(
            max(
                (tmp_path / "out").rglob("*.*"),
                key=lambda file: file.stat().st_size * ("rng" not in file.name) * (file.suffix != ".py"),
            )
        )
        == 0o600
    )


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_a_private_run_folder_gives_private_weights(made, tmp_path, command):
    (tmp_path / "run").chmod(0o700)
    command(made[4], tmp_path / "out")
    weights = [file for file in (tmp_path / "out").rglob("*") if file.suffix in (".pt", ".safetensors", ".distcp")]
    manifests = (tmp_path / "out").rglob("shardwright.json")  # they can hold the model's config and code
    assert {mode(file) for file in (*weights, *manifests)} == {0o600}


def test_a_save_of_several_engines_is_one_save(tmp_path, cli):
    root = case("ds0.20-z2-bf16-w2-accelerate").copy_to(tmp_path / "step_3")
    shutil.copytree(root / "pytorch_model", root / "pytorch_model_1")
    assert "pytorch_model, pytorch_model_1" in cli("export", root, tmp_path / "x.pt", status=1).stderr
    cli("export", root, tmp_path / "x.pt", "--tag", "pytorch_model_1")
    os.truncate(damage.optimizer_file(root / "pytorch_model_1", 0), 3000)
    assert shardwright.verify(root, tag="pytorch_model").ok
    assert shardwright.verify(root).good_for == shardwright.inspect(root).good_for == "weights"
    for command in (COMMANDS["gather"], COMMANDS["reshard"]):
        with pytest.raises(shardwright.DamagedError, match="pytorch_model_1"):
            command(root, tmp_path / "out")


def test_a_save_that_lacks_its_first_model_is_not_whole(tmp_path):
    root = case("ds0.20-z2-bf16-w2-accelerate").copy_to(tmp_path / "step_3")
    (root / "pytorch_model").rename(root / "pytorch_model_1")
    assert shardwright.verify(root).good_for == "nothing"


def test_engines_with_tags_of_their_own_are_one_save_too(tmp_path, cli):
    for tag in ("actor", "critic"):
        shutil.copytree(
            case(damage.STAGES[2]).checkpoint / "global_step3",
            tmp_path / "checkpoint-3" / tag,
            copy_function=shutil.copyfile,
        )
    assert "actor, critic" in cli("export", tmp_path, tmp_path / "x.pt", status=1).stderr
    os.truncate(damage.optimizer_file(tmp_path / "checkpoint-3/critic", 0), 3000)
    assert not shardwright.verify(tmp_path).ok


def test_a_report_replaces_no_file_of_a_save(made):
    with pytest.raises(shardwright.ShardwrightError, match="a file of a checkpoint"):
        shardwright.doctor(report=made[4] / "trainer_state.json", force=True)


def test_an_export_follows_a_job_that_deletes_what_it_is_reading(made, tmp_path):
    newer = made[7].rename(tmp_path / "checkpoint-7")

    def rotate(done, total):
        if newer.exists():
            newer.rename(made[7])
            shutil.rmtree(made[6])
            raise shardwright.DamagedError("is missing")  # so small a save has been read by now

    assert shardwright.export(made[4].parent, tmp_path / "x.pt", progress=rotate).step == 7
