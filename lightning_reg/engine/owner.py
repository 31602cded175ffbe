"""The code that swaps, saves and restores a module's weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from lightning_reg.core.regularizer import Change, Hooks
from lightning_reg.engine.changes import Changes
from lightning_reg.engine.rehearsal import ignore, rehearsal, untraced
from lightning_reg.nn.modes import unfolded
from lightning_reg.nn.weights import ModuleWeights, Weights, checksum


class WeightOwner:
    """Moves a module between its live weights, which train, and its evaluated ones, which are scored.

    It reads and writes them as they are in training mode, so that an adapter is not folded into its base.
    """

    def __init__(self, trainer: Any, module: Any, regularizers: Sequence[Hooks]) -> None:
        self._trainer, self._module, self._regularizers = trainer, module, regularizers
        self.weights = ModuleWeights(module)
        self.changes = Changes(self.weights)
        self.watches_writes = any(regularizer.touches_weights for regularizer in regularizers)
        self._live: Weights | None = None  # held only while the module shows other weights
        self._buffers_shown: Weights = {}
        self._checksums_shown: dict[str, Any] = {}
        self._swapped_in: Weights = {}  # by the user's own hooks, for the latest validation
        self._unfinished: Weights | None = None  # a snapshot that lacks the weights that change by hand
        self._is_unfolded = self._delivered = self._has_looked_after_a_pass = False
        self.is_as_validated = True  # no layer has been replaced since validation began
        self._checksums_at_end: dict[str, Any] | None = None

    @property
    def source(self) -> str:
        """The name of what is evaluated now."""
        averager = self._averager()
        if self._swapped_in:
            return "own"
        return "live" if averager is None else type(averager).__name__

    def optimized_ids(self) -> set[int]:
        self.weights.reshard()
        return {id(self.weights.registered(name)) for name in self.changes.optimized}

    def follow_optimizers(self) -> None:
        """Take note of parameters that are about to be trained for the first time."""
        if self.changes.optimizers_differ(self._trainer.optimizers):
            self.follow_layers()

    def follow_layers(self) -> None:
        with self._unfolded():
            self._announce(self.changes.update(self._trainer.optimizers))

    def follow_all(self) -> None:
        """Take note of every change. Every process must call this together."""
        with self._unfolded():
            self.follow_layers()
            change = self.changes.look_for_writes(self._trainer.world_size) if self.watches_writes else None
            if self._unfinished is not None:
                self._unfinished |= self.weights.copy(self.changes.changing - self._unfinished.keys(), "cpu")
                self._unfinished = None
            self._announce(change)

    def _announce(self, change: Change | None) -> None:
        if change is None:
            return
        self.is_as_validated &= not (change.fresh or change.is_reshaped)
        for name in change.fresh:
            for shown in (self._live or {}, self._buffers_shown, self._swapped_in):
                shown.pop(name, None)
        for regularizer in self._regularizers:
            regularizer.follow(change)

    @contextmanager
    def _unfolded(self) -> Iterator[None]:
        if self._is_unfolded or not self.watches_writes:
            yield
            return
        self._is_unfolded = True
        try:
            with unfolded(self._module):
                yield
        finally:
            self._is_unfolded = False

    def _swapped_names(self) -> set[str]:
        return (self.changes.trained.keys() | self.changes.statistics.keys()) & self.weights.layers.keys()

    def _show(self) -> None:
        """Put the evaluated weights into the module. Calling it again changes nothing."""
        if self._live is not None or self._delivered or not self._differs_from_live():
            return
        with self._unfolded(), torch.no_grad():
            self._live = self.weights.copy(self._swapped_names())
            if averager := self._averager():
                self.weights.write(averager.average() or {})
            for regularizer in self._regularizers:
                regularizer.refine(self._live)

    def hide(self) -> None:
        """Put the live weights back. Calling it again changes nothing."""
        if self._live is not None and not self._delivered:
            with self._unfolded():
                if self._checksums_at_end is None:
                    self.follow_layers()
                self._keep_written_statistics()
                self.weights.write(self._live)
            self._live, self._buffers_shown = None, {}

    def begin_validation(self) -> None:
        with self._unfolded():
            self.forget_validation()
            self.follow_all()
            self._show()
        self.is_as_validated = True
        if self.watches_writes:
            self._checksums_shown = {name: checksum(self.weights.registered(name)) for name in self.changes.trained}
        if self._live is not None:
            self._buffers_shown = self.weights.copy(self.changes.statistics)

    def note_scored(self) -> None:
        """The last validation step has run. A user's own average may be in the module now, and gone in a moment."""
        self.weights.reshard()
        shown, self._checksums_shown = self._checksums_shown, {}
        is_other = any(checksum(self.weights.registered(name)) != value for name, value in shown.items())
        if shown and self._trainer.strategy.reduce_boolean_decision(is_other, all=False):
            with self._unfolded():
                self._swapped_in = self.weights.copy(shown, "cpu")

    def end_validation(self) -> None:
        """Every hook of the validation has run. Every process must call this together."""
        if self._unfinished is not None:
            self.follow_all()
        self.hide()

    def forget_validation(self) -> None:
        self.end_validation()
        self._swapped_in = {}

    def _keep_written_statistics(self) -> None:
        """Some modules compute them anew for validation. Other buffers are not swapped, so they stay anyway."""
        for name, shown in self._buffers_shown.items():
            if self._live is None or name not in self.weights.layers:
                continue
            if not torch.equal(buffer := self.weights.tensors([name])[0], shown):
                self._live[name] = buffer.clone()
                for average in filter(None, (regularizer.average() for regularizer in self._regularizers)):
                    average.get(name, self._live[name]).copy_(buffer)

    @contextmanager
    def shown(self) -> Iterator[None]:
        was_hidden = self._live is None
        self._show()
        try:
            yield
        finally:
            if was_hidden:
                self.hide()

    @contextmanager
    def lent(self) -> Iterator[None]:
        """As `shown`, at any moment: also in one process alone, and between a forward pass and its backward pass."""
        if self._live is None and self._regularizers:
            self.follow_layers()
        swapped = tuple(self.weights.tensors(self._swapped_names()))
        with torch.autograd._unsafe_preserve_version_counter(swapped), self.shown():
            yield

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Have the module hold what a checkpoint is to hold."""
        if self._checksums_at_end is None and not self._delivered:
            with self._unfolded():
                self.follow_all()
                with self.shown():
                    self.weights.write(self._swapped_in)
                    yield
        elif self._is_current():
            with self.shown():
                yield
        else:
            yield

    def snapshot(self) -> Weights:
        """Return a copy, on the CPU, of the evaluated weights that change.

        Those that change by hand are added at the next `follow_all`. By then the module's own hooks have finished
        what they began for validation, such as merging an adapter.
        """
        with self._unfolded(), self.shown():
            self._unfinished = (
                self.weights.copy(self._swapped_names() - self._swapped_in.keys(), "cpu") | self._swapped_in
            )
            return self._unfinished

    def _changing_buffers(self) -> set[int]:
        return {id(self.weights.registered(name)) for name in self.changes.changing & self.weights.buffer_names}

    @contextmanager
    def untraced(self) -> Iterator[None]:
        """Let a further pass run inside a training step. A teacher that it updates by hand is put back."""
        if not self._has_looked_after_a_pass:
            self._has_looked_after_a_pass = True
            self.follow_all()
        by_hand = self.weights.copy(self.changes.changing - self.changes.trained.keys() - self.weights.buffer_names)
        try:
            with untraced(self._module, self._changing_buffers()):
                yield
        finally:
            with torch.autograd._unsafe_preserve_version_counter(tuple(self.weights.tensors(by_hand))):
                self.weights.write(by_hand)

    @contextmanager
    def rehearsal(self, stage: str, log: Any = ignore) -> Iterator[None]:
        """Let the module's steps run outside Lightning's loops. Weights that they change by hand are put back."""
        with self._unfolded():
            before = self.weights.copy(self.changes.may_change() - self.weights.buffer_names, "cpu")
        try:
            with rehearsal(self._module, self._changing_buffers(), stage, log):
                yield
        finally:
            with self._unfolded():
                self.weights.write(before)

    def share_buffers(self) -> None:
        """Give every process the first one's evaluated buffers, which are the ones that a checkpoint holds."""
        self.follow_layers()
        averager = self._averager()
        averaged = (averager and averager.average()) or {}
        names = sorted(self.weights.buffer_names)
        for name, buffer in zip(names, self.weights.tensors(names), strict=True):
            torch.distributed.broadcast(buffer, src=0)
            if name in averaged:
                torch.distributed.broadcast(averaged[name], src=0)

    def deliver(self, restorer: Hooks | None) -> None:
        """Leave the best weights in the module for good, or else the evaluated ones."""
        if self._delivered:
            return
        with self._unfolded():
            self.end_validation()
            self.follow_all()
            best = restorer.best_weights() if restorer else None
            if best is not None or self._differs_from_live():
                # For a checkpoint that is saved after the fit, and then resumed.
                live = self.weights.copy((self.changes.changing | set(best or ())) & self.weights.layers.keys(), "cpu")
                if best is None:
                    self._show()
                    self.weights.write(self._swapped_in)
                else:
                    self.weights.write(best)
                self._live = live
        self._delivered = True

    def end(self) -> None:
        """The fit is over. What is held here describes the module only until someone changes it."""
        self._checksums_at_end = self._checksums() if self._live is not None or self._differs_from_live() else {}
        self.changes.release()

    def _checksums(self) -> dict[str, Any]:
        self.weights.scan()
        names = self.changes.changing & self.weights.layers.keys()
        return {name: checksum(self.weights.registered(name)) for name in names}

    def _is_current(self) -> bool:
        return not self._checksums_at_end or self._checksums_at_end == self._checksums()

    def live_for_checkpoint(self) -> Weights | None:
        """Return the live weights, unless they are the ones in the module. Call it while `saving`."""
        if self._live is None or (self._delivered and not self._is_current()):
            return None
        names = sorted((self.changes.changing - self._live.keys()) & self.weights.layers.keys())
        return self.weights.gather(dict(zip(names, self.weights.tensors(names), strict=True)) | self._live)

    def _averager(self) -> Hooks | None:
        return next((r for r in reversed(self._regularizers) if r.average()), None)

    def _differs_from_live(self) -> bool:
        return self._averager() is not None or bool(self._swapped_in) or any(r.refines() for r in self._regularizers)
