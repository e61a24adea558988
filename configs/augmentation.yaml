# An overlay for asr.yaml. With `loader: {device: cuda}`, the transforms run on the GPU.
transforms:
  - Speed
  - Reverb: {probability: 0.3}
  - AddNoise: {source: data/noise, snr_db: [5, 20]}
  - LogMel: {bins: 80}
  - NormalizeFeatures
  - SpecAugment: {time_masks: 5}
