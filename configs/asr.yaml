# Speech recognition on one corpus. Relative paths are resolved against this file's directory.
corpus: data/train
sample_rate: 16000
batch_duration: 360
min_duration: 0.1
max_duration: 30
filters:
  - len(text) > 0
