"""Pretrain a small HuBERT model on a shardio corpus: predict the labels of masked frames from their context.

    torchrun --standalone --nproc-per-node 2 tools/train_hubert.py CORPUS --classes 100

Each sample needs a field `kmeans` with 50 space-separated labels per second, as in fairseq's .km files.
"""

import argparse

import torch
import torch.distributed as dist
from torch import Tensor, nn
from training_setup import initialize_process_group

import shardio
from shardio.collators import HubertPretraining

SAMPLE_RATE = 16000
WINDOW_LENGTH = 400
HOP_LENGTH = 320
LEARNING_RATE = 1e-3
# These two values mask about half of all frames.
MASK_START_PROBABILITY = 0.08
MASK_SPAN_FRAMES = 10


class HubertModel(nn.Module):
    """A log spectrogram with one frame per label, a convolutional positional encoding, and a Transformer encoder."""

    def __init__(self, class_count: int, hidden_size: int, layer_count: int) -> None:
        super().__init__()
        self.register_buffer("window", torch.hann_window(WINDOW_LENGTH))
        self.projection = nn.Sequential(nn.Linear(WINDOW_LENGTH // 2 + 1, hidden_size), nn.LayerNorm(hidden_size))
        self.mask_embedding = nn.Parameter(torch.zeros(hidden_size))
        self.positional_encoding = nn.Conv1d(hidden_size, hidden_size, 31, padding="same", groups=16)
        layers = [
            nn.TransformerEncoderLayer(hidden_size, 4, dim_feedforward=2 * hidden_size, dropout=0.0, batch_first=True)
            for _ in range(layer_count)
        ]
        self.encoder = nn.Sequential(*layers)
        self.head = nn.Linear(hidden_size, class_count)

    def forward(self, audio: Tensor, mask: Tensor) -> Tensor:
        """Map `audio` [batch, time] and the boolean `mask` [batch, frame] to logits [batch, frame, class]."""
        padded_audio = nn.functional.pad(audio, (0, WINDOW_LENGTH))
        frames = padded_audio.unfold(1, WINDOW_LENGTH, HOP_LENGTH)[:, : mask.shape[1]]
        spectrogram = torch.fft.rfft(frames * self.window).abs().log1p()
        embeddings = torch.where(mask[..., None], self.mask_embedding, self.projection(spectrogram))
        positions = nn.functional.gelu(self.positional_encoding(embeddings.mT).mT)
        return self.head(self.encoder(embeddings + positions))


def sample_mask(labels: Tensor) -> Tensor:
    """Return a boolean mask with the shape of `labels`, which is true in random spans of `MASK_SPAN_FRAMES`."""
    span_starts = (torch.rand(labels.shape, device=labels.device) < MASK_START_PROBABILITY).float()
    padded_starts = nn.functional.pad(span_starts, (MASK_SPAN_FRAMES - 1, 0))
    return nn.functional.max_pool1d(padded_starts, MASK_SPAN_FRAMES, stride=1).bool()


def run_training_step(model: nn.Module, optimizer: torch.optim.Optimizer, batch: dict) -> Tensor:
    """Update `model` on `batch`. Return the count, summed loss and correct count of the masked frames, stacked."""
    labels = batch["kmeans"]
    mask = sample_mask(labels)
    logits = model(batch["audio"], mask)
    masked_count = mask.sum()
    loss_sum = (nn.functional.cross_entropy(logits.mT, labels, reduction="none") * mask).sum()
    optimizer.zero_grad()
    (loss_sum / masked_count.clamp(min=1)).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    correct_count = ((logits.argmax(-1) == labels) & mask).sum()
    return torch.stack([masked_count, loss_sum.detach(), correct_count])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", help="the path or URL of the corpus")
    parser.add_argument("--classes", type=int, required=True, help="the number of classes: the highest label + 1")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--batch-duration", type=float, default=40, help="in seconds; longer samples are dropped")
    parser.add_argument("--width", type=int, default=128, help="the hidden size")
    parser.add_argument("--layers", type=int, default=2, help="the number of Transformer layers")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    device = initialize_process_group()
    # The collator crops to the shortest sample. That avoids padding, and discards little because batches are bucketed.
    collator = HubertPretraining(num_classes=arguments.classes, normalize=True, max_sample_size=250_000)
    dataset = shardio.Dataset(
        arguments.corpus,
        batch_duration=arguments.batch_duration,
        max_duration=arguments.batch_duration,
        sample_rate=SAMPLE_RATE,
        collate_fn=collator,
    )
    loader = shardio.Loader(dataset, device=device)
    torch.manual_seed(dist.get_rank())  # Each rank samples different masks. DDP broadcasts the weights of rank 0.
    model = HubertModel(arguments.classes, arguments.width, arguments.layers).to(device)
    model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)

    for epoch in range(arguments.epochs):
        totals = torch.zeros(3, device=device)
        for batch in loader:
            totals += run_training_step(model, optimizer, batch)
        dist.all_reduce(totals)
        if dist.get_rank() == 0:
            masked_count, loss_sum, correct_count = totals
            loss = loss_sum / masked_count
            accuracy = correct_count / masked_count
            print(f"epoch {epoch}: masked loss {loss:.3f}, accuracy {accuracy:.3f}", flush=True)
    loader.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
