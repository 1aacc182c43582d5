# ResNet-50 on Imagenette with progressive resizing, small enough for two CPU processes.
machines: 2
gpus_per_machine: 1
trainer: {arch: resnet50, init_bn0: true, no_bn_wd: true, optimizer: muon, momentum: 0.85,
          weight_decay: 0.1, label_smoothing: 0.1, val_every: 3}
phases:
  - {ep: 0, sz: 48, bs: 64, min_scale: 0.6}
  - {ep: 1, sz: 64, bs: 64, min_scale: 0.6}
  - {ep: 2, sz: 96, bs: 64, min_scale: 0.6}
  - {ep: [0, 3], lr: [0.012, 0.0]}
