# For tools/train_ctc.py, which takes the corpus as an argument. The batches are small enough for two CPU cores.
batch_duration: 40
max_duration: 40 # A longer sample would exceed batch_duration.
sample_rate: 16000
transforms:
  - LogMel: {bins: 80}
  - NormalizeFeatures
