"""What the tests of resuming share. A job costs more than a tiny run, so several runs take turns in one."""

import gc
import logging
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch.distributed as dist

import shardwright
from shardwright.serialization.torch_reader import open_torch_file
from shardwright.storage.paths import LocalPath


@dataclass(frozen=True)
class Ran:
    """`result` is a ``tests.live.runs.Result``, or None after the ShardwrightError in `error`."""

    result: object
    error: object
    log: str

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        assert self.error is None, f"{self.error}\n{self.log}"
        return getattr(self.result, name)


def attached(recipe, *, before=None, after=None, **options):
    """A turn that trains with Shardwright."""

    def attach(target):
        if before:
            before(target)
        shardwright.attach(target, **options)

    def finish(run):
        shardwright.attach(run.target).wait()
        return after(run) if after else None

    return lambda: _train(recipe, before=attach, after=finish)


def stock(recipe):
    """A turn that trains without it."""
    return lambda: _train(recipe)


def on_rank_0(function, *args):
    """A turn that changes files."""
    return lambda: function(*args) if dist.get_rank() == 0 else None


def on(nodes, turn, mounted=None):
    """The turn, with each rank in the node's folder that `nodes` names for it. The job must have started on nodes."""

    def run():
        from tests.live.mounts import private_mount

        os.chdir((mounted or Path.cwd()).parent)
        os.makedirs(nodes[dist.get_rank()], exist_ok=True)
        os.chdir(nodes[dist.get_rank()])
        if mounted:
            private_mount(mounted)()
        return turn()

    return run


def in_turn(*turns):
    """A job function. Returns each turn's value."""
    from accelerate.state import AcceleratorState, GradientState
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    gc.freeze()  # the frameworks collect garbage often, and would walk all that the server imported
    values = []
    for turn in turns:
        values.append(turn())
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        unset_hf_deepspeed_config()
        dist.barrier()
    return values


def _train(recipe, **hooks):
    from tests.live.runs import train

    return logged(lambda: train(recipe, **hooks))


def logged(work):
    from shardwright.distributed.job import log

    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    log.addHandler(handler)
    try:
        return Ran(work(), None, "\n".join(lines))
    except shardwright.ShardwrightError as error:
        return Ran(None, error, "\n".join(lines))
    finally:
        log.removeHandler(handler)


def assert_continues(resumed, unbroken, step):
    """Bit for bit, from the state that was saved to the last loss."""
    expected = {later: loss for later, loss in unbroken.losses.items() if later > step}
    assert expected
    assert not (found := resumed.start.differences(unbroken.saved[step])), f"{found}\n{resumed.log}"
    assert resumed.losses == expected, f"{resumed.losses} != {expected}"
    assert not (found := resumed.end.differences(unbroken.end)), found


def the_error(ranks, turn):
    """The error of a turn, which must be the same on every rank."""
    errors = {(type(each[turn].error), str(each[turn].error)) for each in ranks}
    assert len(errors) == 1, errors
    assert ranks[0][turn].error is not None, ranks[0][turn].log
    return ranks[0][turn].error


def shard(folder, rank):
    (found,) = folder.rglob(f"*zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
    return found


def flip_a_bit(file):
    """In the largest tensor. The manifest's quick check would see it too in so small a file, so that is told of it."""
    import json
    import zlib

    record = max((r for r in open_torch_file(LocalPath(file)).records() if "/" in r.name), key=lambda r: r.size)
    data = bytearray(file.read_bytes())
    data[record.start + record.size // 2] ^= 1
    file.unlink()  # it may have other links
    file.write_bytes(data)
    for manifest in file.parent.glob("shardwright.json"):
        content = json.loads(manifest.read_text())
        content["files"][file.name]["tail"] = zlib.crc32(data[-65536:])
        manifest.write_text(json.dumps(content))


def copy(source, target):
    shutil.copytree(source, target, symlinks=True)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
