# From --pretrained weights: 10 epochs with AdamW, the first of them for the new head alone.
# docs/benchmarks.md has the figures. Below 25,600 images the batch shrinks, and the rate with it.
machines: 1
gpus_per_machine: 1
trainer:
  precision: auto
  optimizer: adamw
  weight_decay: 0.05
  no_bn_wd: true
  label_smoothing: 0.1
  freeze_epochs: 1
  head_lr_factor: 10
  warmup_steps: 500
  min_steps: 100
  micro_batch: 64
  val_every: 5
  best_by: top1
phases:
  - {ep: 0, sz: 128, bs: 256, min_scale: 0.6}
  - {ep: 7, sz: 224, bs: 256, min_scale: 0.6}
  - {ep: [0, 10], lr: [0.0012, 0.0], shape: cosine}
