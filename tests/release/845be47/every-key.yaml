# Every key that a schedule had in the release.
machines: 2
gpus_per_machine: 4
target_top5: 90
trainer:
  arch: resnet34
  precision: fp16
  loss_scale: 512
  init_bn0: true
  no_bn_wd: true
  momentum: 0.8
  weight_decay: 0.001
  no_crop: true
  no_flip: true
  label_smoothing: 0.1
  nesterov: true
  blurpool: true
  val_flip: true
  val_every: 2
  compile: true
  compress: fp16-residual
  checkpoint_every: 60
  seed: 3
  micro_batch: 16
  batches_per_pushpull: 2
  workers: 2
  cache: "off"
  print_freq: 10
phases:
  - {ep: 0, sz: 64, val_sz: 72, bs: 32, trndir: -sz/160, valdir: -sz/352, min_scale: 0.2}
  - {ep: 1, bs: 64, keep_dl: true}
  - {ep: 3, sz: 96, bs: 32, rect_val: true}
  - {ep: [0, 2], lr: [0.1, 0.5], momentum: [0.95, 0.85]}
  - {ep: [2, 4], lr: [0.5, 0.1], epoch_step: true}
