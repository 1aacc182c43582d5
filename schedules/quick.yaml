# From scratch on 1,000 to 100,000 images: 5 epochs of a small ResNet with Muon, up to 128 px.
# Searched on Imagenette; docs/benchmarks.md has the figures.
machines: 1
gpus_per_machine: 1
trainer:
  arch: resnet10t
  precision: auto
  optimizer: muon
  weight_decay: 0.1
  no_bn_wd: true
  label_smoothing: 0.1
  val_every: 5
phases:
  - {ep: 0, sz: 96, bs: 64, min_scale: 0.5, trndir: -sz/160}
  - {ep: 3, sz: 128, bs: 64, min_scale: 0.5, trndir: -sz/160}

  - {ep: [0, 1], lr: [0.0, 0.01]}
  - {ep: [1, 2], lr: 0.01}
  - {ep: [2, 5], lr: [0.01, 0.0]}
