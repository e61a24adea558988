# An overlay for asr.yaml, for models whose memory also depends on the token count.
# `shardio bins --token-buckets 2` estimates the bins.
batch_duration: null
tokens:
  tokenizer: data/tokenizer.model
  max_tps: 100
buckets:
  bins: [[5, 20], [5, 40], [15, 60], [15, 120], [30, 120], [30, 240]]
  batch_sizes: [96, 80, 32, 24, 14, 10]
  drop_outliers: true
