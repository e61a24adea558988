# 50% English and 50% other languages, by hours. `temperature` upsamples the smaller languages.
corpus:
  by: hours
  sources:
    - corpus: data/train
      weight: 0.5
      tags: {lang: en}
    - weight: 0.5
      by: hours
      temperature: 0.5
      sources:
        - {corpus: data/de, tags: {lang: de}}
        - {corpus: data/no, tags: {lang: no}}
sample_rate: 16000
batch_duration: 360
max_duration: 30
