# HuBERT pretraining, on a corpus whose field `km` has 50 labels per second.
corpus: data/labelled
sample_rate: 16000
batch_frames: 1_400_000
fields: [audio, km]
collate_fn:
  HubertPretraining:
    field: km
    num_classes: 504
    max_sample_size: 250_000
