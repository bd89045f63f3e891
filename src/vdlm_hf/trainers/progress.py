"""One named progress bar for a stage."""

from typing import Any

from tqdm.auto import tqdm
from transformers import TrainerCallback


class StageProgress(TrainerCallback):
    """Shows the latest loss on the bar, on standard error, in place of a line for every log."""

    def __init__(self, name: str) -> None:
        self.name = name

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.bar = tqdm(desc=self.name, total=state.max_steps, initial=state.global_step, mininterval=1)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # A stage that stops improving ends before its most steps.
        self.bar.total = state.max_steps
        self.bar.update()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **kwargs: Any) -> None:
        if shown := {name: logs[name] for name in ("loss", "reward") if name in logs}:
            self.bar.set_postfix(shown, refresh=False)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.bar.close()
