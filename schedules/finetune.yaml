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
  backbone_lr_images: 2000
  micro_batch: 64
  val_every: 5
  best_by: top1
phases:
  - {ep: 0, sz: 128, bs: 128}
  - {ep: 5, sz: 224, bs: 128} # while the learning rate is high enough to adapt to the size
  - {ep: [0, 10], lr: [0.006, 0.0]}
