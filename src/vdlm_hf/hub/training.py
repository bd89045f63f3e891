"""The Hub side of a `Trainer`: our card and our uploads in place of the stock ones."""

import logging
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import fields
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import HfApi
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import httpx
from transformers import Trainer, TrainerState, TrainingArguments
from transformers.utils import PushInProgress

from ..writing import match_config_mode, write_atomically
from .cards import CARD_NAME, Run, render_card, save_card, with_metadata
from .files import PUBLISHED, find_files
from .pushing import push_folder, require_private

logger = logging.getLogger(__name__)

# A card shows these, and every field that a trainer's own arguments add.
STOCK_SETTINGS = (
    "learning_rate",
    "lr_scheduler_type",
    "warmup_steps",
    "weight_decay",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "bf16",
    "fp16",
    "seed",
)


class SharingTrainer(Trainer):
    """Saves a card with the model, and pushes neither pickles nor local paths.

    Attributes:
        dataset_name: For the card: a Hub id or a path, `None` for the built-in word problems, "" if unknown.
        eval_dataset_name: For the card, if the evaluation rows come from another data set.
        overlapping_prompts: For the card: how many evaluation prompts are training prompts too, if that is known.
    """

    dataset_name: str | None = ""
    eval_dataset_name: str | None = None
    overlapping_prompts: int | None = None
    push_in_progress: Any
    # The run and the step whose weights `output_dir` holds.
    _saved_at: tuple[TrainerState, int] | None = None
    _model_name: str | None = None
    _card_metadata: dict[str, Any] = {}

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.args.hub_private_repo and not self.args.push_to_hub:
            # The push may never come, and checks again if it does, so training needs no connection.
            with suppress(OSError, HFValidationError, httpx.TransportError):
                require_private(self._repo_name(), self.args.hub_token)

    def whole_model(self) -> Any:
        """What is shared in place of `self.model`, if that would not be of use alone."""
        return None

    def init_hf_repo(self, *args: Any, **kwargs: Any) -> None:
        if self.args.hub_strategy in ("checkpoint", "all_checkpoints"):
            raise ValueError("This hub_strategy would upload pickled optimiser states. Choose every_save or end.")
        super().init_hf_repo(*args, **kwargs)
        # Now, and not once the training is done.
        if self.args.hub_private_repo and self.is_world_process_zero():
            require_private(self.hub_model_id, kwargs.get("token") or self.args.hub_token)

    def create_model_card(
        self,
        model_name: str | None = None,
        dataset_name: str | None = None,
        tags: str | list[str] | None = None,
        license: str | None = None,
        language: str | None = None,
    ) -> None:
        """Write the card to `output_dir`, unless a person has edited the one that is there."""
        self.dataset_name = dataset_name or self.dataset_name
        # Remembered, since every later save writes the card again.
        self._model_name = model_name or self._model_name
        given = {"tags": tags, "license": license, "language": language}
        self._card_metadata = self._card_metadata | {name: value for name, value in given.items() if value}
        if self.args.should_save:
            is_saved = self._saved_at == (self.state, self.state.global_step)
            save_card(self._card(with_scores=is_saved), self.args.output_dir)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder = output_dir or self.args.output_dir
        with self._card_kept(folder):
            super().save_model(folder, _internal_call=True)
        if self.args.should_save:
            match_config_mode(folder)
        if Path(folder).resolve() == Path(self.args.output_dir).resolve():
            self._saved_at = (self.state, self.state.global_step)
        if _internal_call:
            return
        if self.args.should_save:
            save_card(self._card(), folder)
        if self.args.push_to_hub:
            self.push_to_hub(commit_message="Model save")

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        replace_card: bool = False,
        **card_options: Any,
    ) -> Any:
        """Save to `output_dir`, then upload. `card_options` are those of `create_model_card`."""
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        # Saved before the Hub is contacted, so that a failure there loses nothing.
        self.save_model(_internal_call=True)
        self.create_model_card(**card_options)
        if not self.is_world_process_zero():
            return None
        if self.hub_model_id is None:
            self.init_hf_repo(token=token, private=private)
        self._finish_current_push()
        push = self._upload(commit_message, token, revision, private, replace_card=replace_card)
        folder = self.args.output_dir
        return push(folder) if blocking else self._in_background(push, partial(_copy_published, folder))

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if not self.is_world_process_zero() or self.args.hub_strategy == "end":
            return
        if self.args.hub_always_push:
            self._finish_current_push()
        if self.push_in_progress is None or self.push_in_progress.is_done():
            push = self._upload(f"Training in progress, step {self.state.global_step}")
            self._in_background(push, partial(self._copy_checkpoint, checkpoint_folder))

    def _copy_checkpoint(self, checkpoint_folder: str, copy: str) -> None:
        if (whole := self.whole_model()) is None:
            _copy_published(checkpoint_folder, copy)
        else:
            whole.save_pretrained(copy)
        save_card(self._card(), copy)

    def _upload(
        self,
        message: str | None,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **more: Any,
    ) -> Any:
        more |= {"private": self.args.hub_private_repo if private is None else private}
        more |= {"token": token or self.args.hub_token, "revision": revision or self.args.hub_revision}
        # The files were written just now, and loading them in a thread or on one rank would disturb training.
        return partial(push_folder, repo_id=self.hub_model_id, commit_message=message, verify=False, **more)

    def _in_background(self, push: Callable[[str], Any], fill: Callable[[str], None]) -> Future:
        # From a copy, since training may overwrite or delete the original meanwhile.
        copy = TemporaryDirectory()
        fill(copy.name)

        def upload() -> Any:
            with copy:
                try:
                    return push(copy.name)
                except Exception as error:
                    logger.warning("An upload failed, and the local files are intact: %s", error)
                    raise

        job = HfApi().run_as_future(upload)
        self.push_in_progress = PushInProgress([job])
        return job

    @contextmanager
    def _card_kept(self, folder: str) -> Iterator[None]:
        """Undo what PEFT does to the card when it saves: it adds the base model's local path, among other things."""
        path = Path(folder, CARD_NAME)
        before = path.read_bytes() if self.args.should_save and path.is_file() else None
        yield
        if before is not None and path.read_bytes() != before:
            write_atomically(path, memoryview(before))

    def _repo_name(self) -> str:
        return str(self.args.hub_model_id or Path(self.args.output_dir).resolve().name)

    def _card(self, with_scores: bool = True) -> str:
        args, stock = self.args, {field.name for field in fields(TrainingArguments)}
        shown = [*STOCK_SETTINGS, *(field.name for field in fields(args) if field.name not in stock)]
        settings = {"trainer": type(self).__name__, "steps": self.state.global_step, "processes": args.world_size}
        settings |= {name: getattr(args, name) for name in shown} | {"eval_dataset_name": self.eval_dataset_name}
        model = self.whole_model() or self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        name = self._model_name or self._repo_name().rpartition("/")[2]
        scores = self._current_scores() | {"overlapping_prompts": self.overlapping_prompts} if with_scores else {}
        card = render_card(model, name, Run(self.dataset_name, scores, settings))
        return with_metadata(card, **self._card_metadata)

    def _current_scores(self) -> dict[str, Any]:
        """What was measured on the weights as they are now, and not at an earlier step."""
        state = self.state
        best_is_loaded = self.args.load_best_model_at_end and not self.is_in_train and state.best_model_checkpoint
        step = state.best_global_step if best_is_loaded else state.global_step
        entries = [entry for entry in state.log_history if entry["step"] == step]
        return {name: value for entry in entries for name, value in entry.items() if name.startswith("eval_")}


def _copy_published(folder: str, copy: str) -> None:
    for name, path in find_files(folder, (*PUBLISHED, CARD_NAME)).items():
        Path(copy, name).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, Path(copy, name))
