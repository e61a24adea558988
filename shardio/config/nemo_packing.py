"""Translate NeMo's keys for sequence packing, for conversations and for exact audio token counts."""

from typing import Any

from shardio.config.nemo_keys import NemoReader, NemoSettings
from shardio.config.nemo_sources import SourceTranslator, drop_none

_MIN_CHUNK_FEATURE_FRAMES = 2


def translate_packing(nemo: NemoSettings, reader: NemoReader) -> dict[str, Any]:
    """Return the settings of `Tokens` for `use_packed_sequence_sampling`."""
    if not nemo.use_packed_sequence_sampling:
        return {}
    if nemo.use_multimodal_sampling and nemo.batch_tokens and not nemo.bucket_batch_size:
        return {"packed": True}
    if nemo.sampling_mode != "finite_epochs":  # NeMo's finite epochs cannot be configured without it.
        problem = (
            "shardio does not implement it without use_multimodal_sampling and batch_tokens, or with "
            "bucket_batch_size. Change those, or set it to false for padded batches"
        )
        raise reader.create_error("use_packed_sequence_sampling", problem)
    reader.ignored_keys["use_packed_sequence_sampling"] = "use_packed_sequence_sampling (batches are padded)"
    return {}


def translate_chat(nemo: NemoSettings, translator: SourceTranslator, reader: NemoReader) -> dict[str, Any]:
    """Return the settings of `Tokens` that tokenize conversations. Like NeMo, do so only if a setting needs tokens."""
    if nemo.prompt_format and not translator.has_conversations:
        problem = "this would change the data, and shardio implements it only for conversations. Set it to null"
        raise reader.create_error("prompt_format", f"{problem}, or use the input type lhotse_as_conversation")
    if not (translator.has_conversations and (nemo.prompt_format or nemo.use_multimodal_sampling)):
        return {}
    if len(translator.audio_locator_tags) > 1:
        raise reader.create_error("audio_locator_tag", "its values differ between entries. Use one for all")
    if nemo.prompt_format:
        reader.ignored_keys["prompt_format"] = "prompt_format (the tokenizer's chat template is applied)"
    audio_token = next(iter(translator.audio_locator_tags), None)
    subsampling = translate_token_estimator(nemo, reader)
    return drop_none(
        chat=drop_none(audio_token=audio_token, instruction="{context?}", response_field="text"),
        audio_token_count=subsampling,
        token_equivalent_duration=None if subsampling else nemo.token_equivalent_duration,
    )


def translate_token_estimator(nemo: NemoSettings, reader: NemoReader) -> dict[str, Any] | None:
    """Return `audio_token_estimator` as the settings of a `Subsampling`."""
    estimator = nemo.audio_token_estimator
    if estimator is None:
        return None
    try:
        preprocessor = estimator["preprocessor"]
        hop_length = int(preprocessor["hop_length"])
        stft_offset = 2 * int(preprocessor["stft_pad_amount"]) - int(preprocessor["n_fft"])
        stages = [[stft_offset, hop_length]]
        layers = estimator["subsampling"]
        for layer in [layers] if isinstance(layers, dict) else layers:
            stages += _translate_layer(layer)
        settings = {"stages": stages, "min_chunk_tokens": 1}
        if not estimator.get("chunk_size_seconds"):
            return settings
        min_chunk_frames = hop_length * max(1, _MIN_CHUNK_FEATURE_FRAMES - stft_offset // hop_length)
        chunk_frames = max(min_chunk_frames, round(float(estimator["chunk_size_seconds"]) * nemo.sample_rate))
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        problem = (
            f"expected NeMo's preprocessor and subsampling entries ({error!r}). "
            "Complete it, or remove it and set token_equivalent_duration"
        )
        raise reader.create_error("audio_token_estimator", problem) from None
    return settings | {"chunk_frames": chunk_frames, "min_chunk_frames": min_chunk_frames}


def _translate_layer(layer: dict[str, Any]) -> list[list[int]]:
    match layer.get("type", "conv"):
        case "feature_stacking":
            return [[int(layer["factor"]) - 1, int(layer["factor"])]]
        case "conv":
            stride = int(layer["stride"])
            offset = 2 * int(layer["padding"]) - int(layer["kernel_size"]) + stride
            if layer.get("ceil_mode"):
                offset += stride - 1
            return [[offset, stride] for _ in range(int(layer.get("repeat", 1)))]
    raise ValueError(f"unknown subsampling type {layer['type']!r:.40}")
