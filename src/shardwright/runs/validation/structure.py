"""All that is wrong with one save's structure. `read_contents` stops at the first fault, and this does not."""

from __future__ import annotations

import re
import shlex
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from shardwright.checkpoint import manifest as manifests
from shardwright.checkpoint.findings import Finding, GoodFor, finding, from_error, good_for
from shardwright.checkpoint.manifest import Manifest
from shardwright.checkpoint.state import ZeroState
from shardwright.errors import DamagedError, ShardwrightError, UnsupportedError
from shardwright.formats.deepspeed import validation as shard_set
from shardwright.formats.deepspeed.files import MAX_RANKS, TagFolder, check_name, is_shard_name, missing_files
from shardwright.formats.deepspeed.model_file import ModelFile
from shardwright.formats.deepspeed.reader import read_contents
from shardwright.runs.saves import Save
from shardwright.runs.thinned import Thinned, read_thinned
from shardwright.runs.validation.frameworks import TRAINER_STATE, framework_of, resume_findings
from shardwright.serialization.inert import as_int, dig
from shardwright.serialization.pickled_tensors import as_number
from shardwright.serialization.torch_reader import Outliner, interpreting
from shardwright.serialization.weights import weight_files
from shardwright.storage.paths import StoragePath, UnreachableError
from shardwright.tensors import BF16, DType
from shardwright.text import abbreviate, command, pluralize
from shardwright.transfer.verifier import Record


def _step(saved: object) -> int | None:
    step = dig(saved, "global_steps")
    return None if step is None else as_int(step)


class ValidationReport:
    """Looks at a save when it is made. Damage goes into `findings`, and is never raised.

    Attributes:
        model: Any model file that could be read, rank 0's if possible.
        contents: None if the layout could not be read.
        manifest: None unless there is one that describes these shards.
        world_size: The number of data-parallel ranks, or 0 if no file tells.
        records: What each file that opened stores.
        broken: The names of the shards that did not open.
        stale: Shards that an earlier job left under this tag.
    """

    def __init__(self, save: Save, *, match_by_value: bool = False) -> None:
        """`match_by_value` is that of `read_contents`."""
        self.save = save
        self.findings: list[Finding] = []
        self.tag = TagFolder(save.folder, {}, [])
        self.model: ModelFile | None = None
        self.contents: ZeroState | None = None
        self.manifest: manifests.Manifest | None = None
        self.thinned: Thinned | None = None
        self.precision: DType | None = None
        self.world_size = 0
        self.records: dict[StoragePath, Sequence[Record]] = {}
        self.broken: set[str] = set()
        self.stale: list[StoragePath] = []
        self.framework = "DeepSpeed"
        self.earlier = command("latest", save.run)
        try:
            self.tag = TagFolder.scan(save.folder)
            self._look(match_by_value)
        except ShardwrightError as error:
            self.findings.append(from_error(error, save.folder, self.earlier, "nothing"))

    @property
    def good_for(self) -> GoodFor:
        return good_for(self.findings)

    @property
    def processes(self) -> int:
        return self.world_size * (1 if shard_set.interleaved(self.tag) else max(len(self.tag.groups), 1))

    @property
    def step(self) -> int | None:
        return self.model.step if self.model else self.manifest.step if self.manifest else None

    def cost_of(self, file: object) -> GoodFor:
        """What damage to a file leaves. Below stage 3, the model file has all the weights in the training precision."""
        whole_model = self.model is not None and not any(shards.rank_models for shards in self.tag.groups.values())
        return "weights" if whole_model and "optim_states" in str(file).rpartition("/")[2] else "nothing"

    def _look(self, match_by_value: bool) -> None:
        shards = [entry for entry in self.save.folder.iterdir() if is_shard_name(entry.name)]
        self.model = self._any_model()
        refusal = None
        try:
            self.contents = read_contents(self.save.folder, match_by_value=match_by_value, opened=self.model)
        except ShardwrightError as error:
            refusal = error
        self.framework = framework = framework_of(self.save, self.contents)
        self.world_size = min(max(self.model.world_size, 0), MAX_RANKS) if self.model else self._partition_count()
        faults = [refusal] if refusal else list(self.contents.defects) if self.contents else []
        if faults and (thinned := read_thinned(self.save)):
            self._thinned(thinned)
            return
        if not shards and not self.contents and not self.tag.universal:
            self._without_shards()
            return

        bf16 = self.precision == BF16
        self.stale = shard_set.stale_files(self.tag, self.world_size, bf16) if self.world_size else []
        if self.stale:
            self.findings.append(shard_set.stale_finding(self.stale, self.world_size))
        stale = {file.name for file in self.stale}
        files = {str(file): file for file in (*shards, *self.tag.files()) if file.name not in stale}
        self._open_each(list(files.values()))
        if self.tag.universal and (absent := shard_set.missing_steps(self.tag.universal)):
            faults.append(missing_files(self.save.folder, "step file", absent))
        if faults and not self.tag.universal:
            self._look_closer(bf16)
        self.manifest, departures = check_manifest(self.save, self.broken | stale)
        self._add_new(departures)
        self._add_new([self._from_fault(fault) for fault in faults])
        if self.contents:
            self.findings += self._doubts(self.contents)
        self._add_new(list(resume_findings(self.save, framework, self.contents, self.processes)))

    def _any_model(self) -> ModelFile | None:
        for shards in self.tag.groups.values():
            for path in filter(None, (shards.model, *dict(sorted(shards.rank_models.items())).values())):
                try:
                    model = ModelFile(path)
                    with interpreting(path):
                        self.precision = model.precision
                    return model
                except ShardwrightError:
                    continue
        return None

    def _partition_count(self) -> int:
        """Below stage 3, a node other than the first has optimizer files alone."""
        files = [f for shards in self.tag.groups.values() for each in shards.optimizers.values() for f in each.values()]
        counts = [facts["world size"] for facts in shard_set.fingerprints(files[:4]).values()]
        return next((count for count in counts if isinstance(count, int) and 0 < count <= MAX_RANKS), 0)

    def _open_each(self, files: list[StoragePath]) -> None:
        steps: dict[StoragePath, dict[str, object]] = {}
        outliner = Outliner(_step, self.model.file if self.model else None)
        for path in files:
            try:
                outline, step = outliner.read(path)
                check_name(path, outline.saved_as)
                self.records[path] = outline.records
                if step is not None:
                    steps[path] = {"step": step}
            except ShardwrightError as error:
                self.broken.add(path.name)
                self.findings.append(from_error(error, path, self._remedy(error), self.cost_of(path)))
        self.findings += shard_set.strangers(steps, self._optimizer_step(), self.earlier, "nothing")

    def _look_closer(self, bf16: bool) -> None:
        """The layout has one fault, and may have more."""
        if self.world_size and not shard_set.interleaved(self.tag):
            model = self.model
            sharded = model is not None and model.state.get("param_shapes") is not None
            for kind, found in shard_set.missing_ranks(self.save, self.tag, self.world_size, bf16, sharded):
                usable = kind == "model" and self.contents is not None
                self.findings.append(replace(found, leaves="weights" if usable else self.cost_of(f"{kind[:5]}_states")))
        opened = {file.name for file in self.records}
        for shards in self.tag.groups.values():
            files = [file for each in shards.optimizers.values() for _, file in sorted(each.items())]
            facts = shard_set.fingerprints(file for file in files if file.name in opened)
            self.findings += shard_set.strangers(facts, self.step, self.earlier, self.cost_of("optim_states"))

    def _from_fault(self, fault: ShardwrightError) -> Finding:
        if isinstance(fault, UnsupportedError):
            advice = "Its files can be checked against their checksums, but not their tensors or sizes."
            return finding("unsupported", fault.file or self.save.folder, fault.cause, advice, self.earlier)
        leaves = "weights" if self.contents else self.cost_of(fault.file)
        return from_error(fault, self.save.folder, self._remedy(fault), leaves)

    def _add_new(self, findings: list[Finding]) -> None:
        """One fault shows in several ways. Keep the first, which is the most exact."""
        files = {each.file for each in self.findings if each.severity == "error"}
        seen = {each.code for each in self.findings}
        for each in findings:
            folder_wide = each.file == str(self.save.folder)
            repeat = (
                each.code in seen and ("has no model file" not in each.cause) if folder_wide else each.file in files
            )
            if not repeat and not (each.code == "shards-mixed" and "shards-mixed" in seen and not self.manifest):
                self.findings.append(each)

    def _remedy(self, error: ShardwrightError) -> str:
        if error.code == "lfs-pointer":
            return shlex.join(["git", "-C", str(self.save.folder), "lfs", "pull"])
        return self.earlier

    def _optimizer_step(self) -> int | None:
        groups = self.contents.optimizer.groups if self.contents else []
        try:
            with interpreting(self.save.folder):
                steps = [as_number(each.get("step")) for group in groups for each in (group.scalars, group.settings)]
                return max((int(step) for step in steps if step), default=None)
        except ShardwrightError:  # the pass over the data finds what is wrong with it
            return None

    def _doubts(self, contents: ZeroState) -> Iterator[Finding]:
        model, weights, step = contents.model, contents.weights, self._optimizer_step()
        skipped = model.state.get("skipped_steps")
        least = model.step - (skipped if isinstance(skipped, int) else 0)
        if step is not None and not self.manifest and not least <= step <= model.step + 1:  # start-up may take a step
            cause = f"is at step {model.step}, and the optimizer has taken {pluralize(step, 'step')}"
            advice = "The files are from different saves, unless the run once resumed without its optimizer state."
            yield finding("step-mismatch", model.path, cause, advice, self.earlier)
        if not contents.defects and (weights.frozen_saved is False or weights.missing):
            names = f" ({abbreviate(weights.missing)})" if weights.missing else ""
            cause = f"frozen weights were left out when it was saved{names}"
            advice = "That is usual with LoRA. Keep the base model: a resume or a full export takes them from there."
            fix = command("export", self.save.folder, "OUT", "--base", "MODEL")
            yield finding("frozen-not-saved", self.save.folder, cause, advice, fix)

    def _thinned(self, thinned: Thinned) -> None:
        self.thinned, self.contents, file = thinned, None, thinned.file(self.save)
        cause = f"was reduced to its weights by prune --thin. They are in {file}"
        fix = self.earlier
        self.findings.append(finding("thinned", self.save.folder, cause, "Resume from a later save.", fix, "weights"))
        if (size := file.size()) != thinned.size:
            cause = f"has {size:,} bytes, and was written with {thinned.size:,}"
            raise DamagedError(cause, file=file, code="file-cut" if size < thinned.size else "file-corrupt")
        self.records[file] = [thinned.record(self.save)._replace(file=file)]

    def _without_shards(self) -> None:
        root, folder = self.save.root, self.save.folder
        if manifests.unfinished(root) and str(root) == str(self.save.path):
            cause = "is still being written, or its job died while writing it"
            advice = "Wait for the job, or use an earlier checkpoint."
            self.findings.append(finding("save-unfinished", root, cause, advice, self.earlier, "nothing"))
        elif str(root) == str(folder) and weight_files(root) and (root / TRAINER_STATE).is_file():
            cause = "has weights and no DeepSpeed shards: it was saved with save_only_model, or they were deleted"
            advice = "Trainer cannot resume from it. Start a new run from its weights, or use another checkpoint."
            self.findings.append(finding("save-only-model", root, cause, advice, self.earlier, "weights"))
        else:
            advice = "The save stopped before its first shard, or they are on other nodes. Use an earlier checkpoint."
            raise DamagedError("holds no DeepSpeed shards", file=folder, advice=advice, code="shards-missing")


_LOADED_ON_RESUME = re.compile(r"(custom_checkpoint|scheduler|sampler|scaler|dl_state_dict)\w*\.(pkl|bin|pt)")


def check_manifest(save: Save, reported: Collection[str]) -> tuple[Manifest | None, list[Finding]]:
    """The manifest, if there is one that describes this save, and where the files depart from it.

    `reported` names the files that are already known to be damaged or left over.
    """
    file, earlier = save.folder / manifests.NAME, command("latest", save.run)
    drop = shlex.join(["rm", "--", str(file)])
    try:
        manifest = manifests.read(save.folder)
    except UnreachableError:
        raise
    except ShardwrightError as error:
        return None, [finding("manifest-damaged", file, error.cause, error.advice, drop)]
    if manifest is None:
        return None, []
    wrong = manifests.mismatches(manifest, save.folder)
    here = [name for name in manifest.files if is_shard_name(name) and (save.folder / name).is_file()]
    unlisted = [name for name in wrong if name not in manifest.files]
    replaced = all(isinstance(wrong.get(name), DamagedError) for name in here)
    if replaced and any(name not in reported for name in [*here, *unlisted]):
        cause = "describes none of these shards: a save made without Shardwright has replaced them"
        return None, [finding("manifest-stale", file, cause, "It proves nothing now, and can be deleted.", drop)]

    findings = []
    for name, problem in wrong.items():
        if name in reported or (problem.code == "file-missing" and "zero_pp_rank_" in name):
            continue  # missing ranks are reported as ranges
        if problem.code == "file-missing" or not is_shard_name(name) or not isinstance(problem, DamagedError):
            findings.append(from_error(problem, save.folder / name, earlier, "nothing"))
        else:
            cause = "is not the file that the manifest lists: it is from another save, or was altered"
            advice = "Bring together the files of one save, or use an earlier checkpoint."
            findings.append(finding("shards-mixed", save.folder / name, cause, advice, earlier, "nothing"))
    for name, entry in manifest.beside.items():
        path = save.root / name
        if not path.is_file() and _LOADED_ON_RESUME.fullmatch(name):
            cause, advice = "is missing, and a resume loads it", "Copy it from the first node, or use an earlier save."
            findings.append(finding("file-missing", path, cause, advice, earlier, "weights"))
        elif path.is_file() and manifests.mismatch(entry, path):
            findings.append(changed_beside(path, earlier))
    return manifest, findings


def changed_beside(file: object, fix: str) -> Finding:
    advice = "If nobody edited it, copy it again, or use an earlier checkpoint."
    return finding("beside-changed", file, "has changed since it was saved", advice, fix)
