"""In each rank that a stack starts: lets it run on CPU, records the live model, and kills it in a save if asked."""

import os

if "LOCAL_RANK" in os.environ and os.environ.pop("STACK_UNDER_TEST", None):
    from tests.stacks import rank

    rank.prepare()
