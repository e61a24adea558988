"""A subclass of transformers' `Trainer` that takes shardio loaders."""

import math
from collections.abc import Iterator
from copy import deepcopy
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from shardio.errors import ResumeError, SettingsError, require_package
from shardio.loading.dataset import Dataset
from shardio.loading.loader import Loader
from shardio.sampling.sampler import SamplerState
from shardio.trainers.forecast import forecast_step_counts

with require_package("transformers accelerate", __name__):
    import transformers
    from accelerate.utils import recursively_apply
    from transformers.trainer import TRAINER_STATE_NAME
    from transformers.trainer_pt_utils import find_batch_size
    from transformers.trainer_utils import get_last_checkpoint

_STATE_KEY = "shardio"
_FIRST_EPOCH_KEY = "shardio_first_epoch"


class Trainer(transformers.Trainer):
    """A `transformers.Trainer` that takes a `Loader` or a `Dataset` wherever its base class takes a dataset.

    Each batch is passed to the model as keyword arguments. Each epoch is one of the loader, also after a resume on
    another world size or budget. A resume reads no consumed audio, and evaluation counts each sample once. To combine
    it with another trainer, subclass both.

    Example:
        class SpeechTrainer(Trainer, transformers.Seq2SeqTrainer): ...
    """

    _training_batches: _TrainingBatches | None = None

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        loader = self._to_loader(self.train_dataset)
        if loader is None:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        loader.undo_peek()
        # The base class computes the step counts before it reads this state, but they depend on the loader's position.
        resumed_state = self._read_trainer_state(resume_from_checkpoint)
        if not resumed_state and self.state.global_step and self.args.max_steps <= 0:
            loader.seek_to(SamplerState(loader.epoch))  # An earlier call can have stopped in the middle of an epoch.
        self._training_batches = _TrainingBatches(loader, self.args, resumed_state, self.get_sp_size())
        # It goes first, so that the other callbacks see the current position and epoch.
        self.callback_handler.callbacks.insert(0, self._training_batches)
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self.state.stateful_callbacks = deepcopy(self.state.stateful_callbacks)
            self.remove_callback(_TrainingBatches)
            self._training_batches = None
            loader.close()

    def get_train_dataloader(self) -> Any:
        if self._training_batches is not None:
            return self._training_batches
        loader = self._to_loader(self.train_dataset)
        if loader is None:
            return super().get_train_dataloader()
        return _TrainingBatches(loader, self.args, None, self.get_sp_size())

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        values = super().set_initial_training_values(args, dataloader)
        if self._training_batches is None:
            return values
        _, _, sample_count, total_sample_count, batch_size, _, _ = values
        epoch_count, max_steps = self._training_batches.count_remaining_epochs_and_total_steps()
        # The base class takes all epochs to be equally long, and derives the position of a resumed run from that. With
        # a length that is never reached it runs the remaining epochs, and `_TrainingBatches` ends each.
        update_count = 2 * max_steps + 1
        batch_count = update_count * args.gradient_accumulation_steps
        return epoch_count, update_count, sample_count, total_sample_count, batch_size, batch_count, max_steps

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(self.train_dataset, Loader | Dataset):
            return dataloader  # No batch is skipped, because the loader has its position.
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataset: Any = self.eval_dataset
        if isinstance(eval_dataset, str):
            dataset = dataset[eval_dataset]
        elif eval_dataset is not None:
            dataset = eval_dataset
        loader = self._to_loader(dataset)
        return super().get_eval_dataloader(eval_dataset) if loader is None else _EvaluationBatches(loader, self)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        loader = self._to_loader(test_dataset)
        return super().get_test_dataloader(test_dataset) if loader is None else _EvaluationBatches(loader, self)

    def num_examples(self, dataloader: Any) -> int:
        if isinstance(dataloader, _TrainingBatches | _EvaluationBatches):
            return len(dataloader.loader.dataset.index)
        return super().num_examples(dataloader)

    def _read_trainer_state(self, checkpoint: Any) -> Any:
        """Return the state in the checkpoint that `resume_from_checkpoint=checkpoint` selects, or None."""
        directory = get_last_checkpoint(self.args.output_dir) if checkpoint is True else checkpoint
        if not directory:
            return None
        return transformers.TrainerState.load_from_json(str(Path(directory, TRAINER_STATE_NAME)))

    def _to_loader(self, dataset: Any) -> Loader | None:
        loader = Loader(dataset) if isinstance(dataset, Dataset) else dataset
        if not isinstance(loader, Loader):
            return None
        loader.dataset.replica_size = self.get_tp_size() * self.get_cp_size()
        return loader


class _TrainingBatches(transformers.TrainerCallback):
    """The trainer's data loader, and the callback that aligns its epochs with the loader's and saves the position.

    Args:
        loader: The training loader.
        args: The trainer's arguments.
        resumed_state: The trainer's state in the checkpoint, or None for a new run.
        sequence_parallel_size: DeepSpeed's sequence parallelism makes this many steps of each batch.
    """

    def __init__(self, loader: Loader, args: Any, resumed_state: Any, sequence_parallel_size: int) -> None:
        self.loader = loader
        self._args = args
        self._sequence_parallel_size = sequence_parallel_size
        self._resumed_step = resumed_state.global_step if resumed_state else 0
        self._first_epoch = loader.epoch - (int(resumed_state.epoch or 0) if resumed_state else 0)
        if self._resumed_step and not args.ignore_data_skip:
            saved = resumed_state.stateful_callbacks
            if _STATE_KEY not in saved:
                raise ResumeError(
                    "the checkpoint has no shardio loader state. Set ignore_data_skip=True to resume without one"
                )
            loader.load_state_dict(saved[_STATE_KEY])
            self._first_epoch = saved.get(_FIRST_EPOCH_KEY, 0)
        self._start_position = loader.position  # Where the current epoch started, or was resumed.
        self._is_epoch_starting = False

    def __len__(self) -> int:
        return self.loader.count_steps(self._start_position)

    def __iter__(self) -> Iterator[Any]:
        """Only the last loop before an epoch's first step is the trainer's. The others consume nothing."""
        if not self._is_epoch_starting:
            return self.loader.replay_first_epoch()
        self.loader.seek_to(self._start_position)
        return islice(self.loader.stream(), len(self) - self._start_position.step)

    def count_remaining_epochs_and_total_steps(self) -> tuple[int, int]:
        """Return the number of epochs that the run has left, and its optimizer step count including those taken."""
        if self._args.max_steps > 0:
            return max(0, self._args.max_steps - self._resumed_step), self._args.max_steps
        position = self.loader.position
        epoch_count = math.ceil(self._args.num_train_epochs)
        step_counts = forecast_step_counts(self.loader, position, self._first_epoch + epoch_count - 1)
        if step_counts:
            last_epoch_fraction = 1 - (epoch_count - self._args.num_train_epochs)
            step_counts[-1] = math.ceil(step_counts[-1] * last_epoch_fraction)
            step_counts[0] -= position.step
        update_counts = [self._count_updates(step_count) for step_count in step_counts if step_count > 0]
        return len(update_counts), self._resumed_step + sum(update_counts)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.max_steps > 0:
            state.num_train_epochs = math.ceil(args.max_steps / max(1, self._count_updates(len(self))))
        else:
            state.num_train_epochs = math.ceil(args.num_train_epochs)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._start_position = self.loader.position
        self._is_epoch_starting = True
        self._epoch = self.loader.epoch - self._first_epoch
        self._remaining_updates = self._count_updates(len(self) - self._start_position.step)
        if self._epoch + 1 == args.num_train_epochs and args.max_steps <= 0:
            # The forecast can be an upper bound, and the trainer saves its final checkpoint at `max_steps`.
            state.max_steps = state.global_step + self._remaining_updates

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._is_epoch_starting = False

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # Only at this point has every batch that was fetched for gradient accumulation been used.
        state.stateful_callbacks[_STATE_KEY] = _DeferredState(self.loader)
        state.stateful_callbacks[_FIRST_EPOCH_KEY] = self._first_epoch
        self._remaining_updates -= 1
        state.epoch = self._epoch + 1 - self._remaining_updates / self._count_updates(len(self))
        if not self._remaining_updates:
            control.should_epoch_stop = True

    def _count_updates(self, step_count: int) -> int:
        return math.ceil(step_count * self._sequence_parallel_size / int(self._args.gradient_accumulation_steps))


class _DeferredState:
    """A loader's current state, which is too slow to compute at every step. The trainer copies its state to save it."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._position = loader.position

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        return self._loader.save_position(self._position)


class _EvaluationBatches:
    """One complete epoch, with a gather function that allows unequal batch sizes and excludes repeats."""

    def __init__(self, loader: Loader, trainer: Trainer) -> None:
        if trainer.args.batch_eval_metrics:
            raise SettingsError(
                "batch_eval_metrics=True requires Accelerate's data loaders. Set it to False",
                parameter="batch_eval_metrics",
            )
        self.loader = loader
        self._trainer = trainer

    def __len__(self) -> int:
        return self.loader.dataset.count_steps(SamplerState(0))

    def __iter__(self) -> Iterator[Any]:
        repeat_count = self.loader.stats.repeats
        for batch in self.loader.replay_first_epoch():  # The same loader may be in the middle of a training epoch.
            # A batch holds only the model's arguments, so it has no `is_repeat`.
            is_repeat = self.loader.stats.repeats > repeat_count
            repeat_count = self.loader.stats.repeats
            gather_rows = partial(self._gather_rows, batch_size=find_batch_size(batch), is_repeat=is_repeat)
            self._trainer.gather_function = partial(recursively_apply, gather_rows)  # The trainer resets it afterwards.
            yield batch

    def _gather_rows(self, tensor: torch.Tensor, batch_size: int, is_repeat: bool) -> torch.Tensor:
        """Return the rows of `tensor` from one rank of each model replica whose batch is not a repeat."""
        accelerator = self._trainer.accelerator
        is_repeat = is_repeat or accelerator.process_index % (self.loader.dataset.replica_size or 1) > 0
        # The trainer passes the loss as `eval_batch_size` copies of the batch mean. There must be one per sample.
        copy_count = self._trainer.args.eval_batch_size
        if tensor.is_floating_point() and tensor.shape == (copy_count,) and copy_count != batch_size:
            tensor = tensor[0].repeat(batch_size)
        row_counts = accelerator.gather(torch.tensor([0 if is_repeat else len(tensor)], device=tensor.device))
        tensors_by_rank = accelerator.gather(accelerator.pad_across_processes(tensor)).chunk(len(row_counts))
        return torch.cat([rows[:count] for rows, count in zip(tensors_by_rank, row_counts.tolist(), strict=True)])
