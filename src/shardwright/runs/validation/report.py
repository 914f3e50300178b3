"""The result of validating one save, and the one rule for whether it may be used."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from shardwright.checkpoint.conventions import ENGINE, Framework
from shardwright.checkpoint.findings import Finding, GoodFor, good_for, worst_first
from shardwright.checkpoint.format import ShardReport
from shardwright.checkpoint.manifest import Manifest, ManifestCheck
from shardwright.checkpoint.state import CheckpointState, Header
from shardwright.errors import UnsupportedError
from shardwright.runs.saves import Save
from shardwright.runs.thinned import Thinned
from shardwright.text import command


@dataclass
class ValidationReport:
    """All that was learned of one save. Damage is in `findings`.

    Attributes:
        shards: What its format found.
        check: How its files compare with its manifest.
        thinned: Set if `prune --thin` has reduced it to its weights.
        remains: What its shards still hold then.
    """

    save: Save
    shards: ShardReport = field(default_factory=ShardReport)
    framework: Framework = ENGINE
    check: ManifestCheck = field(default_factory=ManifestCheck)
    thinned: Thinned | None = None
    remains: CheckpointState | None = None
    findings: list[Finding] = field(default_factory=list)

    @property
    def state(self) -> CheckpointState | None:
        """None if the tensors were not looked for, or cannot be found."""
        return self.shards.state

    @property
    def header(self) -> Header | None:
        return self.shards.header

    @property
    def manifest(self) -> Manifest | None:
        return self.check.manifest

    @property
    def step(self) -> int | None:
        return self.header.step if self.header else self.manifest.step if self.manifest else None

    @property
    def world_size(self) -> int | None:
        return self.shards.partitioning.world_size

    @property
    def good_for(self) -> GoodFor:
        return good_for(self.findings)

    @property
    def earlier(self) -> str:
        """The command that finds a whole save of the same run."""
        return command("latest", self.save.run)

    def left_without(self, file: object) -> GoodFor:
        """What damage to a file in the save's folder leaves it good for."""
        return self.shards.left_without(self.save.format.role_of(str(file).removeprefix(f"{self.save.folder}/")))

    def obstacle(self, *, weights_only: bool = False) -> Finding | None:
        """The chief reason not to read the shards. They have been found, so a faulty `latest` is none."""
        for each in worst_first(self.findings):
            damage = each.severity == "error" and each.code != "latest-dangling"
            if damage and (each.leaves == "nothing" or not weights_only):
                return each
            if each.code == "manifest-damaged" and isinstance(self.check.damage, UnsupportedError):
                return replace(each, code="unsupported")  # a later release wrote it, and we cannot tell what it says
            if each.code == "thinned" or (each.code == "save-only-model" and self.save.unstarted):
                return each
        return None
