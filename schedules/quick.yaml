# From scratch on 1,000 to 100,000 images: 5 epochs of a small ResNet with Muon, up to 128 px.
# Tuned on Imagenette; docs/benchmarks.md has the figures. Muon needs no warm-up here, and one
# falling ramp keeps its shape at any --epochs.
machines: 1
gpus_per_machine: 1
trainer:
  arch: resnet10t
  precision: auto
  optimizer: muon
  momentum: 0.85
  weight_decay: 0.1
  no_bn_wd: true
  label_smoothing: 0.1
  val_every: 5
  cuda_graphs: true
  fill_last_batch: true
phases:
  - {ep: 0, sz: 96, bs: 64, min_scale: 0.5, trndir: -sz/160}
  - {ep: 3, sz: 128, bs: 64, min_scale: 0.5, trndir: -sz/160}
  - {ep: [0, 5], lr: [0.012, 0.0]}
