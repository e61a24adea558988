# A NeMo config, for shardio.from_nemo_config and --nemo-config.
model:
  sample_rate: 16000
  train_ds:
    use_lhotse: true
    sample_rate: ${model.sample_rate}
    input_cfg:
      - type: nemo
        manifest_filepath: data/train.jsonl
        weight: 0.7
        tags: {lang: en}
      - type: nemo
        manifest_filepath: data/de  # A shardio corpus is accepted instead of a manifest.
        weight: 0.3
        tags: {lang: de}
    shuffle: true
    use_bucketing: true
    batch_duration: 360
    quadratic_duration: 15
    max_duration: 30
    perturb_speed: true
  validation_ds:
    manifest_filepath: data/dev
    sample_rate: ${model.sample_rate}
    batch_size: 32
