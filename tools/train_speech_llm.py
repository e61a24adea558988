"""Train a speech LLM on packed conversations: Whisper's encoder, a projector and an instruction-tuned language model.

    torchrun --standalone --nproc-per-node 2 tools/train_speech_llm.py CORPUS --checkpoint last.pt

CORPUS holds conversations, plain samples with a transcript, or both. The encoder is frozen.
With --checkpoint, a killed run resumes at the batch after its last checkpoint, on any number of ranks.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from training_setup import initialize_process_group, load_checkpoint, save_checkpoint

import shardio
from shardio.collators import CausalLmInputs
from shardio.transforms import Speed, WhisperLogMel

AUDIO_TOKEN = "<|AUDIO|>"
SAMPLE_RATE = 16000
MAX_CLIP_SECONDS = 30
# Whisper has a mel frame every 10 ms and an encoder state every 20 ms. Four states make one audio token.
MEL_HOP_LENGTH = 160
STATES_PER_TOKEN = 4
MEL_FRAMES_PER_TOKEN = 2 * STATES_PER_TOKEN
PROJECTOR_LEARNING_RATE = 1e-3
LLM_LEARNING_RATE = 5e-5


def count_audio_tokens(frame_count: int) -> int:
    return -(-frame_count // (MEL_HOP_LENGTH * MEL_FRAMES_PER_TOKEN))


class SpeechLlm(nn.Module):
    """A language model whose audio tokens are replaced with the projected states of a speech encoder."""

    def __init__(self, encoder_name: str, llm_name: str, chat: shardio.Chat) -> None:
        super().__init__()
        whisper = transformers.WhisperModel.from_pretrained(encoder_name, dtype=torch.float32)
        self.encoder = whisper.encoder.requires_grad_(False)
        self.llm = transformers.AutoModelForCausalLM.from_pretrained(llm_name, dtype=torch.float32).train()
        if len(chat.tokenizer) > self.llm.config.vocab_size:
            self.llm.resize_token_embeddings(len(chat.tokenizer))
        self.audio_token_id = chat.audio_token_id
        hidden_size = self.llm.config.hidden_size
        self.projector = nn.Sequential(
            nn.Linear(STATES_PER_TOKEN * self.encoder.config.d_model, hidden_size),
            nn.GELU(),
            nn.Linear(hidden_size, hidden_size),
        )

    def forward(
        self,
        input_ids: Tensor,
        input_features: Tensor | None = None,
        feature_attention_mask: Tensor | None = None,
        **llm_inputs,
    ) -> Tensor:
        """Return the sum of the losses of the labelled tokens."""
        embeddings = self.llm.get_input_embeddings()(input_ids)
        state_size = self.projector[0].in_features
        states = embeddings.new_zeros(0, state_size)  # DDP requires the projector's gradient without audio too.
        if input_features is not None:
            states = self.encoder(input_features).last_hidden_state.reshape(len(input_features), -1, state_size)
            states = states[feature_attention_mask[:, ::MEL_FRAMES_PER_TOKEN].bool()]
        is_audio = (input_ids == self.audio_token_id)[..., None]
        embeddings = embeddings.masked_scatter(is_audio, self.projector(states))
        return self.llm(inputs_embeds=embeddings, num_items_in_batch=1, **llm_inputs).loss


def run_training_step(model: nn.Module, optimizer: torch.optim.Optimizer, batch: dict) -> Tensor:
    """Update `model` on `batch`. Return the summed loss and the label count of all ranks, stacked."""
    loss_sum = model(**batch)
    totals = torch.stack([loss_sum.detach(), (batch["labels"] >= 0).sum()])
    dist.all_reduce(totals)
    optimizer.zero_grad()
    # DDP averages gradients over ranks. This gives every label the same weight, whichever pack it is in.
    (loss_sum * dist.get_world_size() / totals[1]).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return totals


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", nargs="+", help="the path or URL of each corpus")
    parser.add_argument("--encoder", default="openai/whisper-tiny", help="a Whisper model")
    parser.add_argument("--llm", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a model with a chat template")
    parser.add_argument("--instruction", default="Transcribe the audio.", help="for samples without `messages`")
    parser.add_argument("--batch-tokens", type=int, default=1024, help="per rank; longer samples are dropped")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--checkpoint", type=Path, help="resume from this file if it exists, and save to it")
    parser.add_argument("--save-every", type=int, default=100, metavar="STEPS", help="the checkpoint interval")
    parser.add_argument("--log-every", type=int, default=10, metavar="STEPS", help="the logging interval")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    device = initialize_process_group()
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.llm)
    tokenizer.add_tokens([AUDIO_TOKEN], special_tokens=True)
    chat = shardio.Chat(
        tokenizer, audio_token=AUDIO_TOKEN, instruction=arguments.instruction, max_clip_duration=MAX_CLIP_SECONDS
    )
    torch.manual_seed(0)
    model = SpeechLlm(arguments.encoder, arguments.llm, chat).to(device)
    dataset = shardio.Dataset(
        arguments.corpus,
        tokens=shardio.Tokens(
            chat, batch_tokens=arguments.batch_tokens, packed=True, audio_token_count=count_audio_tokens
        ),
        buckets=shardio.Buckets(drop_outliers=True),
        sample_rate=SAMPLE_RATE,
        transforms=[Speed(), WhisperLogMel(bins=model.encoder.config.num_mel_bins)],
        collate_fn=CausalLmInputs(),
    )
    loader = shardio.Loader(dataset, device=device)
    parameter_groups = [
        {"params": model.projector.parameters(), "lr": PROJECTOR_LEARNING_RATE},
        {"params": model.llm.parameters(), "lr": LLM_LEARNING_RATE},
    ]
    optimizer = torch.optim.AdamW(parameter_groups)
    components = {"model": model, "optimizer": optimizer, "loader": loader}
    load_checkpoint(arguments.checkpoint, components)
    parallel_model = nn.parallel.DistributedDataParallel(model)

    for epoch in range(loader.epoch, arguments.epochs):
        totals = torch.zeros(2, device=device)
        for step, batch in enumerate(loader, 1):
            totals += run_training_step(parallel_model, optimizer, batch)
            if step % arguments.save_every == 0:
                save_checkpoint(arguments.checkpoint, components)
            if step % arguments.log_every == 0 and dist.get_rank() == 0:
                print(f"step {step}: {totals[1]:.0f} labels, loss {totals[0] / totals[1]:.3f}", flush=True)
        save_checkpoint(arguments.checkpoint, components)
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: {totals[1]:.0f} labels, loss {totals[0] / totals[1]:.3f}", flush=True)
    loader.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
