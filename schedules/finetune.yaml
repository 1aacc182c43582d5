# From --pretrained weights: 10 epochs with AdamW, the first of them for the new head alone.
# docs/finetuning.md says how it is fitted to the data and the weights.
machines: 1
gpus_per_machine: 1
trainer:
  precision: auto
  optimizer: adamw
  weight_decay: 0.05
  no_bn_wd: true
  label_smoothing: 0.1
  no_crop: true
  freeze_epochs: 1
  warmup_steps: 500
  min_steps: 50
  backbone_lr_images: 2500
  micro_batch: 64
  val_every: 5
  best_by: top1
phases:
  - {ep: 0, sz: 160, bs: 128}
  - {ep: 8, sz: 224, bs: 128}
  - {ep: [0, 10], lr: [0.005, 0.0], shape: cosine}
