"""Tests that run real DeepSpeed jobs on CPU. ``tests.live.harness`` explains how to write one."""
