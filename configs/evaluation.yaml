# Every sample, in corpus order. With several ranks, skip the samples that are marked in `is_repeat`.
corpus: data/dev
sample_rate: 16000
batch_size: 20
shuffle: false
