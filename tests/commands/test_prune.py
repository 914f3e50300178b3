import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
import torch
from safetensors.torch import load_file

from shardwright import ShardwrightError, diff, export, latest, load_into, open_checkpoint, prune, verify
from shardwright.errors import MissingWeightsError
from shardwright.storage import disk
from tests import damage
from tests.cases import DATA, assert_identical, case, snapshot
from tests.damage import STAGES, codes

TRAINER = "ds0.20-z3-bf16-w2-trainer"


def left(run):
    return sorted(path.name for path in run.iterdir() if path.is_dir())


def tags(*steps):
    return sorted(f"global_step{step}" for step in steps)


def test_it_asks_first(cli, tmp_path):
    damage.make_run(tmp_path, TRAINER, [9, 10, 100])
    before = snapshot(tmp_path)
    assert "Would delete 1 checkpoint" in cli("prune", tmp_path, "--keep", 2, "--dry-run").stdout
    for answer in ("n\n", "\n", ""):
        assert "nothing was removed" in cli("prune", tmp_path, "--keep", 1, input=answer, status=1).stderr
    cli("prune", tmp_path, "--keep", 0, "--yes", status=2)
    cli("prune", tmp_path / "checkpoint-9" / "global_step9", "--keep", 1, "--yes", status=2)
    assert snapshot(tmp_path) == before
    assert json.loads(cli("prune", tmp_path, "--keep", 2, "--json", input="y\n").stdout)["done"]
    assert left(tmp_path) == ["checkpoint-10", "checkpoint-100"]
    assert "Nothing to remove" in cli("prune", tmp_path, "--keep", 2).stdout


@pytest.mark.parametrize("stage", STAGES)
def test_newer_damaged_saves_neither_count_nor_go(stage, tmp_path):
    made = damage.make_run(tmp_path, STAGES[stage], [1, 2, 4, 5])
    damage.optimizer_file(made[5], 1).unlink()
    damage.flip_bit(damage.optimizer_file(made[4], 1))
    damage.age(tmp_path)
    prune(tmp_path, keep=1)
    assert left(tmp_path) == tags(2, 4, 5)


def test_an_older_incomplete_save_goes_only_once_it_is_long_untouched(tmp_path):
    made = damage.make_run(tmp_path, STAGES[2], [1, 2])
    damage.optimizer_file(made[1], 1).unlink()
    assert prune(tmp_path, keep=1).changes == ()
    damage.age(made[1])
    prune(tmp_path, keep=1)
    assert left(tmp_path) == tags(2)


@pytest.mark.parametrize("whole", [(), (1,)])
def test_a_node_that_sees_only_its_own_shards_loses_none(tmp_path, whole):
    for step, folder in damage.make_run(tmp_path, STAGES[3], [1, 2, 4]).items():
        for file in folder.glob("*pp_rank_[12]_*") if step not in whole else ():
            file.unlink()
    damage.age(tmp_path)
    before = snapshot(tmp_path)
    result = prune(tmp_path, keep=1)
    assert snapshot(tmp_path) == before
    assert "other nodes" in result.checkpoints[-1].reason


def test_the_best_stays_even_after_the_run_has_moved(tmp_path):
    made = damage.make_run(tmp_path, TRAINER, [1, 2, 4])
    (made[4] / "trainer_state.json").write_text(json.dumps({"best_model_checkpoint": "/old/place/checkpoint-1/"}))
    prune(tmp_path, keep=1)
    assert left(tmp_path) == ["checkpoint-1", "checkpoint-4"]


def test_lightnings_best_stay(tmp_path):
    for step in (1, 2, 4, 5):
        root = case("ds0.20-z2-bf16-w2-lightning").copy_to(tmp_path / f"epoch=0-step={step}.ckpt")
        for file in root.rglob("*.pt"):
            damage.set_step(file, step)
    best = {"best_model_path": "/x/epoch=0-step=1.ckpt", "best_k_models": {"/x/epoch=0-step=4.ckpt": 0.5}}
    file = damage.model_file(root)
    torch.save(torch.load(file, weights_only=False) | {"callbacks": {"ModelCheckpoint{}": best}}, file)
    assert [each.step for each in prune(tmp_path, keep=1).changes] == [2]


def test_a_run_folder_may_be_named_like_a_trainer_checkpoint(tmp_path):
    run = tmp_path / "checkpoint-2024"
    made = damage.make_run(run, STAGES[2], [1, 2])
    assert latest(run).path == str(made[2])
    prune(tmp_path, keep=1)
    assert left(run) == tags(2)


def test_what_latest_names_what_is_linked_and_what_was_renamed_stay(tmp_path):
    made = damage.make_run(tmp_path, STAGES[2], [1, 2, 4, 5, 6, 7])
    (tmp_path / "latest").write_text("global_step1")
    (tmp_path / "best").symlink_to(made[2].name)
    (tmp_path / "global_step8").symlink_to(made[7].name)
    made[4].rename(tmp_path / "global_step4-for-the-paper")
    (made[5] / "data.json").write_text("{}")
    (made[7] / "data.json").symlink_to(made[5] / "data.json")
    assert [each.path for each in prune(tmp_path, keep=1).changes] == [str(made[6])]


def test_files_that_are_not_the_checkpoints_stay(tmp_path):
    made = damage.make_run(tmp_path, TRAINER, [1, 2])
    mine = [made[1] / "notes.txt", made[1] / "eval" / "model.safetensors", made[1] / "global_step1" / "x.pt"]
    mine.append(tmp_path / "checkpoint-0" / "thesis.tex")
    for file in mine:
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
    damage.age(tmp_path)
    for _ in range(2):
        prune(tmp_path, keep=1)
        assert {f for f in tmp_path.rglob("*") if f.is_file() and made[2] not in f.parents} == set(mine)


def test_several_runs_are_refused(tmp_path):
    for name in "ab":
        damage.make_run(tmp_path / name, STAGES[2], [1])
    with pytest.raises(ShardwrightError, match="several runs"):
        prune(tmp_path, keep=1)


def test_a_plan_that_has_gone_stale_removes_nothing(tmp_path):
    made = damage.make_run(tmp_path, STAGES[2], [1, 2])
    with pytest.raises(ShardwrightError, match="went away"):
        prune(tmp_path, keep=1, confirm=lambda plan: not shutil.rmtree(made[2]))
    assert verify(made[1]).ok


@pytest.mark.parametrize("name", [*STAGES.values(), TRAINER, "ds0.20-z2-bf16-w2-trainer"])
def test_thinning_keeps_the_exact_weights(name, tmp_path):
    made = damage.make_run(tmp_path, name, [1, 2])
    prune(tmp_path, keep=1, thin=True)
    file = made[1] / ("weights.safetensors" if "z2-bf16-w2-trainer" in name else "model.safetensors")
    assert_identical(load_file(file), case(name).weights())
    assert not list(made[1].rglob("*optim_states.pt"))
    result = verify(made[1])
    assert (result.ok, result.good_for, codes(result)) == (True, "weights", ["thinned"])
    assert diff(made[1], made[2]).same
    assert prune(tmp_path, keep=1, thin=True).changes == prune(tmp_path, keep=1).changes == ()
    damage.flip_bit(file, file.stat().st_size - 1)
    assert "checksum-mismatch" in codes(verify(made[1]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", [STAGES[2], STAGES[3], TRAINER, "ds0.20-z2-bf16-w2-trainer"])
def test_thinning_in_16_bits_writes_no_second_copy(name, dtype, tmp_path):
    made = damage.make_run(tmp_path / "run", name, [1, 2])
    before = snapshot(made[1])
    assert [each.action for each in prune(tmp_path / "run", keep=1, thin=True, dtype=dtype).changes] == ["thin"]
    added = [load_file(file) for file in snapshot(made[1]).keys() - before.keys() if file.suffix == ".safetensors"]
    assert len(added) == (0 if "z2" in name and dtype == torch.bfloat16 else 1)
    assert not list(made[1].rglob("*optim_states.pt"))
    assert codes(verify(made[1])) == ["thinned"]
    assert "was thinned" in export(made[1], tmp_path / "out.safetensors", dtype=dtype).notes[0]
    for found in (*added, load_file(tmp_path / "out.safetensors")):
        assert_identical(found, case(name).weights(dtype))
    assert prune(tmp_path / "run", keep=1).changes == ()


def test_rounded_weights_pass_neither_for_masters_nor_for_a_save_to_resume(cli, tmp_path):
    run = tmp_path / "run"
    made = damage.make_run(run, STAGES[2], [1, 2])
    prune(run, keep=1, thin=True, dtype="bf16")
    for words in (["export", made[1], tmp_path / "a.pt"], ["average", *made.values(), tmp_path / "b.pt"]):
        assert cli(*words).stderr.count("only in bfloat16") == 1
    assert "only in bfloat16" in diff(made[1], made[2]).notes[0]
    assert "rounded to bfloat16" in cli("inspect", made[1]).stdout
    assert verify(made[1]).good_for == "weights"
    for words in (
        ["reshard", made[1], tmp_path / "c", "--world-size", 2],
        ["export", made[1], tmp_path / "d", "--optimizer"],
    ):
        cli(*words, status=1)
    shutil.rmtree(made[2])
    assert "no whole checkpoint" in cli("latest", run, status=1).stderr


@pytest.mark.parametrize("thin", [False, True])
def test_a_save_that_is_written_again_during_the_question_stays(thin, tmp_path):
    damage.make_run(tmp_path / "run", TRAINER, [1, 2])
    damage.age(tmp_path / "run")

    def meanwhile(_plan):
        damage.optimizer_file(tmp_path / "run/checkpoint-1", 0).touch()
        return True

    assert prune(tmp_path / "run", keep=1, thin=thin, confirm=meanwhile).changes == ()
    assert latest(tmp_path / "run/checkpoint-1").step == 1


def as_release_1_wrote_it(checkpoint):
    (note,) = checkpoint.rglob("shardwright-thinned.json")
    (old,) = (DATA / "released-1").rglob(note.name)
    fields = json.loads(note.read_text())
    note.write_text(json.dumps({key: fields[key] for key in json.loads(old.read_text())}))


def test_an_early_save_keeps_its_masters_although_the_rest_looks_like_stage_0(tmp_path):
    early = case("ds0.3.16-z2-fp16-w3")
    made = {step: tmp_path / f"run/global_step{step}" for step in (1, 2)}
    for step, folder in made.items():
        shutil.copytree(early.checkpoint / "global_step3", folder, copy_function=shutil.copyfile).chmod(0o755)
        damage.set_step(folder / "mp_rank_00_model_states.pt", step)
    assert [each.step for each in prune(tmp_path / "run", keep=1, thin=True).changes] == [1]
    for _ in range(2):
        export(made[1], tmp_path / "out.safetensors", force=True)
        assert_identical(load_file(tmp_path / "out.safetensors"), early.weights())
        assert codes(verify(made[1])) == ["thinned"]
        as_release_1_wrote_it(made[1])
    (made[1] / "shardwright-thinned.json").write_text("{")
    with pytest.raises(ShardwrightError, match=r"thinned\.json"):
        export(made[1], tmp_path / "fp16.safetensors")


def test_an_old_note_is_not_for_a_later_save_of_stage_0(tmp_path):
    later = case("ds0.20-z0-fp32-w1")
    folder = later.copy_to(tmp_path / "run") / "global_step3"
    for name in ("global_step1/shardwright-thinned.json", "weights.safetensors"):
        shutil.copy(DATA / "released-1/trainer/checkpoint-1" / name, folder)
    export(folder, tmp_path / "out.safetensors")
    assert_identical(load_file(tmp_path / "out.safetensors"), later.weights())


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
def test_a_thinned_save_has_the_working_weights_that_it_had(dtype, tmp_path):
    out, source = tmp_path / "out.safetensors", case(STAGES[2])
    truth = source.weights(torch.bfloat16)
    truth |= {name: source.truth[f"buffer/{name}"] for name in truth if f"buffer/{name}" in source.truth}
    old = {stage: damage.make_run(tmp_path / str(stage), STAGES[stage], [1, 2])[1] for stage in (2, 3)}
    for save in old.values():
        assert prune(save.parent, keep=1, thin=True, dtype=dtype).changes
    for release_1 in [False, True] if dtype == "fp32" else [False]:
        for save in old.values() if release_1 else ():
            as_release_1_wrote_it(save)
        assert "thinned" not in str(export(old[2], out, weights="working", force=True).notes).replace(str(tmp_path), "")
        assert_identical(load_file(out), {n: t.float() if t.is_floating_point() else t for n, t in truth.items()})
        with pytest.raises(MissingWeightsError, match="no working copy"):
            export(old[3], out, weights="working", force=True)


def test_an_average_that_was_copied_into_the_model_outlives_thinning(tmp_path):
    made, name = damage.make_run(tmp_path / "run", STAGES[2], [1, 2]), "blocks.1.down.weight"
    master = case(STAGES[2]).truth[f"fp32/{name}"]
    damage.poke([damage.model_file(made[1])], master.bfloat16(), 7.0)
    assert prune(tmp_path / "run", keep=1, thin=True).changes
    with pytest.raises(ShardwrightError, match="--weights working"):
        export(made[1], tmp_path / "out.safetensors")
    for version, first in (("working", 7.0), ("masters", master[0, 0])):
        export(made[1], tmp_path / f"{version}.safetensors", weights=version)
        assert load_file(tmp_path / f"{version}.safetensors")[name][0, 0] == first


def test_python_reads_a_thinned_save(tmp_path):
    made, truth = damage.make_run(tmp_path, STAGES[3], [1, 2, 4]), case(STAGES[3]).weights()
    prune(tmp_path, keep=2, thin=True, dtype="bf16")
    prune(tmp_path, keep=1, thin=True)
    rounded, exact = open_checkpoint(made[1]), open_checkpoint(made[2])
    assert (rounded.rounded_to, exact.rounded_to, exact.step, exact.stage) == ("bfloat16", None, 2, 3)
    assert_identical({name: each.torch() for name, each in exact.weights.items()}, truth)
    with pytest.raises(MissingWeightsError, match="weights alone"):
        exact.optimizer_state["blocks.1.down.weight"]
    layer = torch.nn.Linear(*truth["blocks.1.down.weight"].shape[::-1])
    load_into(layer, made[2], strip_prefix="blocks.1.down")
    assert torch.equal(layer.weight, truth["blocks.1.down.weight"])
    with pytest.warns(UserWarning, match="only in bfloat16"):
        load_into(layer, made[1], strip_prefix="blocks.1.down")
    assert torch.equal(layer.weight, truth["blocks.1.down.weight"].bfloat16().float())


@pytest.mark.parametrize(("stage", "dtype"), [(2, None), (2, "fp32"), (2, "bf16"), (3, "bf16")])
def test_what_is_freed_is_what_the_disk_gains(stage, dtype, tmp_path):
    damage.make_run(tmp_path, STAGES[stage], [1, 2])
    before = snapshot(tmp_path)
    plan, done = (prune(tmp_path, keep=1, thin=bool(dtype), dtype=dtype, dry_run=dry) for dry in (True, False))
    sizes = [sum(map(len, filter(None, files.values()))) for files in (before, snapshot(tmp_path))]
    assert done.freed == sizes[0] - sizes[1] > 0
    assert plan.freed == done.freed + sum(note.stat().st_size for note in tmp_path.rglob("*thinned.json"))


@pytest.mark.parametrize("thin", [False, True])
def test_progress_runs_once_through_all_that_goes(thin, tmp_path):
    damage.make_run(tmp_path, STAGES[3], [1, 2, 4])
    seen = []
    result = prune(
        tmp_path, keep=1, thin=thin, confirm=lambda _: not seen.clear(), progress=lambda *at: seen.append(at)
    )
    assert seen == sorted(seen)
    assert {total for _, total in seen} == {seen[-1][0]} == {result.bytes}


def test_a_save_that_thinning_would_enlarge_stays_whole(tmp_path):
    made = damage.make_run(tmp_path, STAGES[2], [1, 2])
    for save in made.values():
        saved = torch.load(damage.model_file(save), weights_only=False)
        saved["module"]["base.weight"] = torch.ones(500, 500, dtype=torch.bfloat16)
        torch.save(saved, damage.model_file(save))
    before = snapshot(tmp_path)
    assert "would write 1.0 MB" in prune(tmp_path, keep=1, thin=True).checkpoints[0].reason
    assert snapshot(tmp_path) == before
    assert prune(tmp_path, keep=1, thin=True, dtype="bf16").freed > 0


def test_weights_that_fp16_cannot_hold_are_not_thinned_to_it(cli, tmp_path):
    made = damage.make_run(tmp_path, STAGES[3], [1, 2])
    damage.poke(made[1].iterdir(), case(STAGES[3]).truth["fp32/blocks.1.down.weight"], 1e6)
    before = snapshot(tmp_path)
    assert "too large for fp16" in prune(tmp_path, keep=1, thin=True, dtype="fp16").checkpoints[0].reason
    for flags in (["--dtype", "bf16"], ["--thin", "--dtype", "int8"], ["--keep-every", 0]):
        cli("prune", tmp_path, "--keep", 1, "--yes", *flags, status=2)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("thin", [False, True])
def test_every_nth_step_stays_whole(thin, tmp_path):
    made = damage.make_run(tmp_path, TRAINER, [5, 10, 15, 20, 25, 35])
    before = snapshot(made[10]) | snapshot(made[20])
    assert [each.step for each in prune(tmp_path, keep=1, keep_every=10, thin=thin).changes] == [5, 15, 25]
    assert snapshot(made[10]) | snapshot(made[20]) == before


def test_a_save_whose_weights_are_damaged_is_not_thinned(tmp_path):
    made = damage.make_run(tmp_path, STAGES[3], [1, 2])
    file = damage.optimizer_file(made[1], 0)
    master = case(STAGES[3]).truth["fp32/blocks.1.down.weight"].flatten()[:3]
    damage.flip_bit(file, file.read_bytes().index(damage.as_bytes(master)))
    before = snapshot(tmp_path)
    assert "altered" in prune(tmp_path, keep=1, thin=True).checkpoints[0].reason
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("thin", [False, True])
def test_it_can_be_stopped_at_any_call_and_run_again(thin, tmp_path, monkeypatch):
    damage.make_run(tmp_path / "start", TRAINER, [1, 2])
    for stop_at in count():
        run, calls = shutil.copytree(tmp_path / "start", tmp_path / str(stop_at)), count()

        def stopping(call, calls=calls, stop_at=stop_at):
            def wrapper(*args):
                if next(calls) >= stop_at:
                    raise SystemExit  # nothing may be tidied either, as after a kill
                return call(*args)

            return wrapper

        with monkeypatch.context() as patch:
            for name in ("rename", "remove", "sync", "sync_folder"):
                patch.setattr(disk, name, stopping(getattr(disk, name)))
            try:
                prune(run, keep=1, thin=thin)
                break
            except SystemExit:
                pass
        assert latest(run).step == 2
        prune(run, keep=1, thin=thin)
        if thin:
            assert_identical(load_file(run / "checkpoint-1" / "model.safetensors"), case(TRAINER).weights())
            assert not list((run / "checkpoint-1").rglob("*optim_states.pt"))
        else:
            assert left(run) == ["checkpoint-2"]
    assert stop_at > 2


@pytest.mark.parametrize("thin", [False, True])
def test_several_at_once(thin, tmp_path):
    made = damage.make_run(tmp_path, TRAINER, [1, 2, 4, 5, 6])
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: prune(tmp_path, keep=2, thin=thin), range(3)))
    assert {file.parents[1] for file in tmp_path.rglob("*optim_states.pt")} == {made[5], made[6]}
    assert all(diff(made[step], made[6]).same for step in made if thin or step > 4)
    assert len(left(tmp_path)) == (5 if thin else 2)
