"""One deterministic training run, under a bare engine, Trainer, Accelerate or Lightning.

    result = jobs.run(train, 2, Recipe("lightning", stage=3, save_at=(3,)), before=some_function)[0]

Each run saves and resumes with its framework's own calls. A test that needs more control calls ``build`` in its own
job function, and then ``run.train()``.
"""

from dataclasses import dataclass
from importlib import import_module


@dataclass(frozen=True)
class Result:
    losses: dict  # step (the first is 1) -> mean loss over the global batch
    rates: dict  # step -> each group's learning rate in that step
    start: object  # the Truth before this job's first step, so after any resume
    saved: dict  # step in save_at -> the Truth that was saved
    end: object  # the Truth after the last step
    extra: object  # what the ``after`` hook returned


def build(recipe):
    """The recipe's ``Run`` (see ``runs.base``), ready to train. Call it inside a job."""
    return import_module(f"{__name__}.{recipe.framework}").FrameworkRun(recipe)


def train(recipe, *, before=None, on_step=None, after=None):
    """A job function that builds the run and trains it.

    ``before(target)`` gets the engine, Trainer, Accelerator or Lightning Trainer, ahead of any resume. Only the bare
    engine exists by then. ``on_step(run)`` follows each step, ahead of its save, and ``after(run)`` the last.
    """
    run = build(recipe)
    run.on_step = on_step
    if before:
        before(run.target)
    run.train()
    end = run.truth()
    return Result(run.losses, run.rates, run.start or end, run.saved, end, after(run) if after else None)
