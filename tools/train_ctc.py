"""Train a small character-level CTC model on a shardio corpus.

    torchrun --standalone --nproc-per-node 2 tools/train_ctc.py CORPUS
    torchrun --standalone --nproc-per-node 2 tools/train_ctc.py --config configs/multilingual.yaml

With --checkpoint, a killed run resumes at the batch after its last checkpoint, on any number of ranks.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from training_setup import initialize_process_group, load_checkpoint, save_checkpoint

import shardio

ALPHABET = " 'abcdefghijklmnopqrstuvwxyz0123456789"
BASE_CONFIG_PATH = Path(__file__).parents[1] / "configs/ctc.yaml"
MEL_BIN_COUNT = 80
STRIDE = 3
LEARNING_RATE = 0.002


def encode_text(text: str | None) -> Tensor:
    """Return the labels of the characters of `text` that are in `ALPHABET`. Label 0 is the CTC blank."""
    labels = [ALPHABET.index(character) + 1 for character in (text or "").lower() if character in ALPHABET]
    return torch.tensor(labels, dtype=torch.long)


class CtcModel(nn.Module):
    """One strided convolution over log-mel features, followed by residual dilated convolutions."""

    def __init__(self, hidden_size: int = 128, layer_count: int = 4) -> None:
        super().__init__()
        self.front = nn.Conv1d(MEL_BIN_COUNT, hidden_size, 5, stride=STRIDE, padding=2)
        self.blocks = nn.ModuleList(
            nn.Conv1d(hidden_size, hidden_size, 5, padding="same", dilation=1 + index % 2)
            for index in range(layer_count)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(hidden_size) for _ in range(layer_count))
        self.head = nn.Linear(hidden_size, len(ALPHABET) + 1)

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Map `features` [batch, time, mel] to log probabilities [time / STRIDE, batch, label] and their lengths."""
        hidden_states = self.front(features.mT)
        for block, norm in zip(self.blocks, self.norms, strict=True):
            hidden_states = hidden_states + nn.functional.gelu(block(norm(hidden_states.mT).mT))
        log_probs = self.head(hidden_states.mT).log_softmax(-1).transpose(0, 1)
        return log_probs, (lengths - 1) // STRIDE + 1


def run_training_step(model: nn.Module, optimizer: torch.optim.Optimizer, batch: dict) -> Tensor:
    """Update `model` on `batch`, and return the mean loss."""
    labels = [encode_text(text) for text in batch["text"]]
    label_lengths = torch.tensor([len(sample_labels) for sample_labels in labels])
    log_probs, output_lengths = model(batch["features"], batch["features_lens"])
    targets = torch.cat(labels).to(log_probs.device)
    loss = nn.functional.ctc_loss(log_probs, targets, output_lengths, label_lengths, zero_infinity=True)
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return loss.detach()


def train_model(
    loader: shardio.Loader,
    device: torch.device,
    epoch_count: int,
    checkpoint: Path | None = None,
    save_every: int = 100,
) -> None:
    """Train a new model, or the one in `checkpoint`, until the end of `epoch_count` epochs."""
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(CtcModel().to(device))
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    components = {"model": model, "optimizer": optimizer, "loader": loader}
    load_checkpoint(checkpoint, components)

    for epoch in range(loader.epoch, epoch_count):
        loss_sum = torch.zeros((), device=device)
        sample_count = torch.zeros((), device=device)
        for step, batch in enumerate(loader, 1):  # All ranks take the same number of steps, so DDP needs no join().
            batch_size = len(batch["text"])
            loss_sum += run_training_step(model, optimizer, batch) * batch_size
            sample_count += batch_size
            if step % save_every == 0:
                save_checkpoint(checkpoint, components)
        save_checkpoint(checkpoint, components)
        dist.all_reduce(loss_sum)
        dist.all_reduce(sample_count)
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: {sample_count:.0f} samples, loss {loss_sum / sample_count:.3f}", flush=True)
    loader.close()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", nargs="?", help="the path or URL of the corpus (default: the one in --config)")
    parser.add_argument("--config", action="append", default=[], help="a file or key=value; overrides configs/ctc.yaml")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--checkpoint", type=Path, help="resume from this file if it exists, and save to it")
    parser.add_argument("--save-every", type=int, default=100, metavar="STEPS", help="the checkpoint interval")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    device = initialize_process_group()
    loader = shardio.load_config(BASE_CONFIG_PATH, *arguments.config).loader(arguments.corpus, device=device)
    train_model(loader, device, arguments.epochs, arguments.checkpoint, arguments.save_every)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
