"""A save records whether the working weights are the masters, rounded. Its sample must find any one that is not."""

import pytest

from tests.live.recipe import Recipe
from tests.live.runs import build


@pytest.mark.parametrize("stage", [2, 3])
def test_each_parameter_is_looked_at_whether_it_is_overwritten_or_replaced(jobs, stage):
    def run():
        from shardwright.backends.deepspeed.masters import holds_its_masters

        run = build(Recipe(stage=stage, dtype="bf16", model="gpt2", zero={"sub_group_size": 3000}, steps=1))
        run.train()

        def held():
            return {holds_its_masters(run.engine, sample=sample) for sample in (False, True)}

        assert held() == {True}
        for name, parameter in run.engine.module.named_parameters():
            working = getattr(parameter, "ds_tensor", parameter)
            memory, values = working.data, working.data.clone()
            for part in (slice(None), 0, -1):
                memory.view(-1)[part] += 1
                assert held() == {False}, (name, part)
                memory.copy_(values)
            working.data = values + 1
            assert held() == {False if stage == 3 else None}, name
            working.data = memory
        assert held() == {True}

    jobs.run(run, 1)
