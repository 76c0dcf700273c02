"""Keeps a folder of checkpoints: restores the newest sound one, and saves in the background.

Every replica tries to save every checkpoint. The first to claim it in a folder writes it there. So
a shared folder gets one copy, and a folder on each host gets one on each.
"""

import contextlib
import logging
import os
import re
import secrets
import shutil
import threading
import zlib
from pathlib import Path

from hetccl.elastic.state import JobState
from hetccl.engine.errors import DeadlineError, HetcclError, MismatchError, UsageError
from hetccl.replication import checkpoint_files
from hetccl.replication.checkpoint_files import Snapshot
from hetccl.replication.local_replica import Shards

_log = logging.getLogger("hetccl")
_KEPT = 2
_CHECKPOINT = re.compile(r"step-(\d{8}|[1-9]\d{8,})")
_CLAIM = re.compile(r"\.claim-(\d+)-.*")
_DAMAGED = "damaged"
"""A file of this name keeps a checkpoint from being deleted."""


class Checkpoints:
    """One rank's side of the folder. All shards of its replica make the same calls."""

    def __init__(self, folder: Path, state: JobState, shards: Shards, timeout: float) -> None:
        self._folder, self._state, self._shards, self._timeout = folder, state, shards, timeout
        self.tried = 0
        """The latest step that was restored, or that this rank has set out to save."""
        self._writer: threading.Thread | None = None
        self._failure = ""
        """Why the latest save failed, if it did."""
        self._check_folder()

    def restore(self) -> None:
        """Loads the newest checkpoint that every shard can read, if there is one."""
        candidates = sorted(self._steps()) if self._state.shard.number == 0 else []
        while step := self._shards.add([candidates.pop() if candidates else 0])[0]:
            path, contents, refusal = self._path(step), None, None
            try:
                contents = checkpoint_files.read(path, self._state)
            except MismatchError as error:
                refusal = error
            except checkpoint_files.DAMAGE as error:
                self._mark_damaged(path, error)
            has_failed = self._shards.on_any_shard(contents is None)
            if refusal:
                raise refusal
            if contents and not has_failed:
                self._state.unpack(*contents)
                self.tried = step
                return

    def save(self, job: str, step: int) -> None:
        """Copies the state to the host, and writes it in the background. A failure is logged."""
        if write := self._prepare(job, step):
            self._writer = threading.Thread(
                target=self._write, args=write, name="hetccl-checkpoint", daemon=True
            )
            self._writer.start()

    def save_last(self, job: str, step: int, replace: bool = False) -> None:
        """Returns once the step is on disk, or is another replica's to write. A failure raises.

        With `replace`, it saves even if this job has already saved that step.
        """
        self.wait()
        is_due = replace or self._failure or step != self.tried
        claimant = f"{job}, again" if replace else job  # A name can claim a step only once.
        if is_due and (write := self._prepare(claimant, step)):
            self._write(*write)
        if self._failure:
            raise HetcclError(self._failure)

    def wait(self) -> None:
        if self._writer:
            self._writer.join(self._timeout)
            if self._writer.is_alive():
                raise DeadlineError(
                    f"the checkpoint of step {self.tried} was not written to {self._folder} "
                    f"within {self._timeout:g} s; use a faster disk, or raise the timeout"
                )

    def _check_folder(self) -> None:
        probe = self._folder / f".probe-{self._shards.name}"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            if self._state.shard.number == 0:
                probe.touch()
        except OSError as error:
            raise UsageError(
                f"checkpoints cannot be saved in {self._folder} ({error}); name a writable folder"
            ) from error
        self._shards.on_any_shard(False)  # Waits for the probe.
        is_apart = self._shards.on_any_shard(not probe.exists())
        probe.unlink(missing_ok=True)
        if is_apart:
            raise UsageError(
                f"the shards of this replica do not see the same {self._folder}, so no host would "
                "have a whole checkpoint; use a shared folder, or shard inside one host"
            )

    def _prepare(self, job: str, step: int) -> tuple[Snapshot, Path, int] | None:
        self.wait()
        self.tried, self._failure = step, ""
        claim = self._folder / f".claim-{step}-{zlib.crc32(job.encode()):08x}"
        try:
            is_ours = self._claim(claim)
        except OSError as error:
            self._fail(step, error)
            return None
        return (Snapshot.of(self._state), claim / "files", step) if is_ours else None

    def _claim(self, claim: Path) -> bool:
        """Renaming a folder is atomic, and fails if the target has anything in it."""
        bid = claim.with_name(f"{claim.name}-{secrets.token_hex(4)}")
        (bid / "files").mkdir(parents=True)
        (bid / "replica").write_text(self._shards.name)
        try:
            bid.rename(claim)
        except OSError:
            shutil.rmtree(bid)
        return (claim / "replica").read_text() == self._shards.name

    def _write(self, snapshot: Snapshot, files: Path, step: int) -> None:
        try:
            if snapshot.write(files):
                self._publish(files, step)
        except OSError as error:
            self._fail(step, error)

    def _publish(self, files: Path, step: int) -> None:
        """The last shard to finish does this. If two finish at once, one of them wins."""
        complete = files.with_name("complete")
        try:
            files.rename(complete)
        except FileNotFoundError:
            return
        _sync(complete)
        path = self._path(step)
        if path.exists():  # It is damaged, outdated, or of another run.
            aside = path.rename(path.with_name(f"{path.name}.replaced-{secrets.token_hex(4)}"))
            _log.warning("there was already a checkpoint of step %d; it is now %s", step, aside)
        complete.rename(path)
        _sync(self._folder)
        _log.info("saved %s", path)
        self._delete_older(step)

    def _delete_older(self, step: int) -> None:
        """One of a later step is another run's, and stays. So does one with anything else in it."""
        steps = sorted(each for each in self._steps() if each <= step)
        sound = [each for each in steps if checkpoint_files.holds_only_shards(self._path(each))]
        for old in sound[:-_KEPT]:
            doomed = self._folder / f".claim-{old}-deleted"  # So that no reader sees half of it.
            with contextlib.suppress(OSError):
                self._path(old).rename(doomed)
        for path in self._folder.iterdir():
            if (found := _CLAIM.fullmatch(path.name)) and int(found[1]) < min(
                sound[-_KEPT:], default=0
            ):
                shutil.rmtree(path, ignore_errors=True)

    def _mark_damaged(self, path: Path, error: Exception) -> None:
        if path.exists():  # If not, a running job has just deleted it.
            _log.warning("the checkpoint %s is damaged (%s), and is passed over", path, error)
            with contextlib.suppress(OSError):
                (path / _DAMAGED).touch()

    def _fail(self, step: int, error: OSError) -> None:
        self._failure = f"the checkpoint of step {step} was not saved in {self._folder}: {error}"
        _log.error("%s", self._failure)

    def _steps(self) -> list[int]:
        names = (path.name for path in self._folder.iterdir())
        return [int(found[1]) for name in names if (found := _CHECKPOINT.fullmatch(name))]

    def _path(self, step: int) -> Path:
        return self._folder / f"step-{step:08}"


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
