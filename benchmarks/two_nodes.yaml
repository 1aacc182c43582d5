# `sprint`'s model and method for two CPU processes: two epochs on images of 64 px.
trainer:
  {arch: resnet50h, precision: auto, init_bn0: true, optimizer: muon, weight_decay: 0.1,
   no_bn_wd: true, label_smoothing: 0.1, fill_last_batch: true, val_every: 0}
phases:
  - {ep: 0, sz: 24, bs: 256, min_scale: 0.5}
  - {ep: 1, sz: 32, bs: 256, min_scale: 0.5}
  - {ep: [0, 2], lr: [0.008, 0.0]}
