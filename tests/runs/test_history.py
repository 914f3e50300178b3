"""A run folder under random saves, roll-backs, crashes, copies, user files, `prune` and rotation, against a model."""

import itertools
import json
import os
import random
import shutil
import zlib
from dataclasses import dataclass

import pytest

import shardwright
from shardwright.checkpoint.conventions import TRAINER
from shardwright.checkpoint.manifest import FileEntry, Lineage, Manifest, key_of
from shardwright.runs import history, rotation
from shardwright.runs.commit import IN_PLACE, staging_name
from shardwright.runs.saves import Save, checkpoints_in
from shardwright.storage.paths import LocalPath
from tests import damage

SOURCE = "ds0.20-z3-bf16-w2-trainer"
STEPS = range(4, 30)


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    return damage.make_run(tmp_path_factory.mktemp("stock"), SOURCE, STEPS)


def entry(file):
    data = file.read_bytes()
    return FileEntry(len(data), 0, f"{zlib.crc32(data):08x}", zlib.crc32(data[-65536:]))


@dataclass(eq=False)
class Node:
    """A save in the model: a tree of parents, which deletion does not change."""

    step: int
    parent: "Node | None"

    @property
    def ancestry(self):
        return [*(self.parent.ancestry if self.parent else ()), self]


class World:
    """Stands in for the job, with real shards. `tests/live/training/test_history.py` shows that a real one records the
    same.
    """

    def __init__(self, stock, run):
        self.stock, self.run, self.clock = stock, run, itertools.count(1000)
        self.on_disk, self.notes, self.tip, self.at, self.lineage = {}, set(), None, None, Lineage()
        run.mkdir()

    def path(self, step):
        return self.run / f"checkpoint-{step}"

    def save(self, step, attached=True):
        self.lineage = history.among(self.lineage, checkpoints_in(LocalPath(self.run)))
        tag = shutil.copytree(self.stock[step], self.path(step), dirs_exist_ok=True) / f"global_step{step}"
        if attached:
            files = {file.name: entry(file) for file in tag.glob("*.pt")}
            beside = {file.name: entry(file) for file in self.stock[step].iterdir() if file.is_file()}
            made = Manifest(os.urandom(16).hex(), step, 2, next(self.clock), files, beside, lineage=self.lineage)
            (tag / "shardwright.json").write_bytes(made.encode())
            self.lineage = history.continued(self.lineage, [key_of(made.id)])
        self.tip = self.at = self.on_disk[step] = Node(step, self.at)

    def resume(self, step):
        save = Save.at(LocalPath(self.path(step) / f"global_step{step}"))
        self.at, self.lineage = self.on_disk[step], history.continued(save.lineage, save.keys)

    def present(self):
        return {step for step in STEPS if any(self.path(step).glob("global_step*/*optim_states.pt"))}

    def parts(self):
        """The steps of the line, of abandoned saves, and of other runs."""
        ancestry = self.tip.ancestry
        line = sorted(step for step, node in self.on_disk.items() if node in ancestry)
        kin = sorted(step for step, node in self.on_disk.items() if node.ancestry[0] is ancestry[0])
        return line, [step for step in kin if step not in line], [step for step in self.on_disk if step not in kin]

    def expect_gone(self, steps):
        for step in steps:
            del self.on_disk[step]
        assert self.present() == set(self.on_disk)


@pytest.mark.parametrize("seed", range(12))
def test_what_survives_and_which_is_newest(stock, tmp_path, seed):
    draw, world = random.Random(seed), World(stock, tmp_path / "run")
    for step in (4, 6, 8)[: draw.randrange(4)]:
        world.save(step, attached=False)
    if world.on_disk:
        world.resume(draw.choice(list(world.on_disk)))

    for turn in range(14):
        action = draw.choice(["save"] * 4 + ["back", "back", "fresh", "crash", "copy", "note", "prune", "rotate"])
        if action == "back" and world.on_disk:
            world.resume(draw.choice(list(world.on_disk)))
        elif action == "fresh" and draw.random() < 0.4:
            world.at, world.lineage = None, Lineage()
        step = (world.at.step if world.at else 3) + draw.randint(1, 3)
        if step not in STEPS:
            break
        if action in ("save", "back", "fresh", "rotate") or not turn:
            world.save(step)
        line, abandoned, others = world.parts()
        ambiguous, keep = any(other > world.tip.step for other in others), draw.randint(1, 3)

        if action == "crash" and not world.path(step + 1).exists():
            (world.path(step + 1) / staging_name("0" * 32) / IN_PLACE).mkdir(parents=True)
            assert ambiguous or shardwright.open_checkpoint(world.run).step == world.tip.step
            shutil.rmtree(world.path(step + 1))  # as the next save under that name would
        elif action == "copy":
            for minute, folder in enumerate(draw.sample(sorted(world.run.iterdir()), len(os.listdir(world.run)))):
                for file in folder.rglob("*"):
                    os.utime(file, (1e9 + 60 * minute,) * 2)
        elif action == "note":
            world.notes.add(note := world.path(draw.choice(list(world.on_disk))) / "README.md")
            note.write_text("mine")
        elif action == "rotate":
            rotation.rotate(world.run, TRAINER, keep, [world.path(world.tip.step)])
            world.expect_gone([*abandoned, *line][:-keep])
            world.notes = {note for note in world.notes if note.exists()}  # as under stock Trainer
        elif action == "prune" and not ambiguous:
            also = draw.random() < 0.5
            shardwright.prune(world.run, keep=keep, abandoned=also)
            world.expect_gone(line[:-keep] + abandoned * also)

        assert all(note.read_text() == "mine" for note in world.notes)
        if ambiguous:
            for command in (
                shardwright.latest,
                shardwright.open_checkpoint,
                lambda run: shardwright.prune(run, keep=1),
            ):
                with pytest.raises(
                    shardwright.ShardwrightError, match=f"checkpoint-{world.tip.step}/.*checkpoint-{max(others)}/"
                ):
                    command(world.run)
        else:
            assert (
                shardwright.latest(world.run, quick=True).step
                == shardwright.open_checkpoint(world.run).step
                == world.tip.step
            )


@pytest.fixture
def rolled_back(stock, tmp_path):
    world = World(stock, tmp_path / "run")
    for step in (4, 8, 12):
        world.save(step)
    world.resume(4)
    world.save(7)
    return world


def test_manifests_of_release_0_1_go_by_their_times(rolled_back):
    for file in rolled_back.run.rglob("shardwright.json"):
        file.write_text(json.dumps({k: v for k, v in json.loads(file.read_text()).items() if k != "lineage"}))
    reasons = {each.step: each.reason for each in shardwright.prune(rolled_back.run, keep=1).checkpoints}
    assert [reasons[step].partition(":")[0] for step in (4, 8, 12)] == ["older", "abandoned", "abandoned"]
    assert shardwright.latest(rolled_back.run).step == 7


def test_a_damaged_tip_falls_back_along_its_line(rolled_back):
    damage.flip_bit(damage.optimizer_file(rolled_back.path(7), 1))
    assert shardwright.latest(rolled_back.run).step == 4


def test_a_job_without_shardwright_continues_by_step(rolled_back):
    rolled_back.save(14, attached=False)
    assert shardwright.latest(rolled_back.run).step == 14


def test_neither_a_resharded_nor_a_thinned_save_becomes_the_newest(rolled_back):
    shardwright.reshard(rolled_back.path(12), rolled_back.run / "checkpoint-12-small", world_size=1)
    assert shardwright.open_checkpoint(rolled_back.run).step == 7
    shardwright.prune(rolled_back.run, keep=2, thin=True, abandoned=True)
    assert rolled_back.present() == {4, 7}
    assert shardwright.open_checkpoint(rolled_back.run).step == 7


def test_file_times_only_make_prune_keep_more(stock, tmp_path):
    world = World(stock, tmp_path / "run")
    for age, step in enumerate((7, 12, 8, 4)):
        world.save(step, attached=False)
        damage.age(world.path(step), 600 * age)
    assert shardwright.latest(world.run).step == 12
    shardwright.prune(world.run, keep=1)
    assert world.present() == {7, 12}


@pytest.mark.parametrize("lose", [lambda file: file.write_text("{"), os.unlink])
def test_an_abandoned_save_stays_so_without_its_manifest(rolled_back, lose):
    lose(rolled_back.path(12) / "global_step12/shardwright.json")
    assert shardwright.latest(rolled_back.run).step == 7
    shardwright.prune(rolled_back.run, keep=1)
    assert rolled_back.present() == {7, 8, 12}


def test_a_stretch_without_shardwright_does_not_split_a_run(stock, tmp_path):
    world = World(stock, tmp_path / "run")
    world.save(4)
    world.save(6, attached=False)
    world.resume(6)
    world.save(8)
    shardwright.prune(world.run, keep=1)
    assert world.present() == {8}


def test_a_save_whose_trainer_state_is_written_is_not_finished_yet(rolled_back):
    (rolled_back.path(9) / staging_name("0" * 32) / IN_PLACE).mkdir(parents=True)
    shutil.copy(rolled_back.path(7) / "trainer_state.json", rolled_back.path(9))
    assert shardwright.open_checkpoint(rolled_back.run).step == 7
