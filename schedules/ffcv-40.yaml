# One machine of 8 GPUs, 40 epochs at 160 and 192 px, after FFCV's ImageNet example.
# Source: libffcv/ffcv-imagenet, which reports 77.2% top-1 and 93.2% top-5 in 35.6 min on 8 A100s.
# Its ramp over epochs 29 to 34 rounds to one jump. This project has not reproduced its accuracy.
machines: 1
gpus_per_machine: 8
trainer:
  arch: resnet50
  precision: fp16
  no_bn_wd: true
  label_smoothing: 0.1
  blurpool: true
  val_flip: true
phases:
  - {ep: 0, sz: 160, bs: 512, trndir: -sz/352, val_sz: 256}
  - {ep: 32, sz: 192, bs: 512, trndir: -sz/352, val_sz: 256}

  - {ep: [0, 2], lr: [0.0, 1.7]}
  - {ep: [2, 40], lr: [1.7, 0.0]}
