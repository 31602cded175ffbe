"""A callback that divides a run's wall time among its phases."""

import json
import os
import time
from collections import Counter
from pathlib import Path

import lightning as L

PHASES = ("Start-up", "Loading", "Steps", "Validation", "Epoch ends", "Finish")


class Phases(L.Callback):
    """In a command, it counts from the time in PHASES_SINCE and leaves its result in `phases.json`."""

    def __init__(self):
        self.seconds, self._phase = Counter(), "Start-up"
        self._since = float(os.environ.get("PHASES_SINCE", time.time()))

    def _enter(self, phase):
        self.seconds[self._phase] += (now := time.time()) - self._since
        self._phase, self._since = phase, now

    def on_train_epoch_start(self, *args):
        self._enter("Loading")

    def on_train_batch_start(self, *args):
        self._enter("Steps")

    def on_train_batch_end(self, *args):
        self._enter("Loading")

    def on_validation_start(self, *args):
        self._enter("Validation")

    def on_validation_end(self, *args):
        self._enter("Epoch ends")

    def on_train_end(self, *args):
        self._enter("Finish")
        Path("phases.json").write_text(json.dumps(self.seconds))

    def finish(self):
        self._enter("Finish")
        return self.seconds
