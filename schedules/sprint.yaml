# One machine of 8 GPUs, 21 epochs of resnet50h with Muon, sized for an estimated 240 s on H100s.
# No run on ImageNet stands behind it, so its accuracy is untested. The sizes and batches are
# `fast`'s. The learning rate is lower than the best on small data, since this run has ten times the
# steps. The decay is one straight line, cut where a run that misses its target goes back to.
machines: 1
gpus_per_machine: 8
target_top5: 93
trainer:
  arch: resnet50h
  precision: fp16
  init_bn0: true
  optimizer: muon
  weight_decay: 0.1
  no_bn_wd: true
  label_smoothing: 0.1
  cuda_graphs: true
  fill_last_batch: true
  val_every: 0
  extensions: 2
phases:
  - {ep: 0, sz: 96, bs: 256, trndir: -sz/160}
  - {ep: 12, sz: 128, bs: 256, trndir: -sz/160}
  - {ep: 18, sz: 224, bs: 256, trndir: -sz/352}
  - {ep: 20, sz: 288, bs: 128, trndir: -sz/352, min_scale: 0.5, rect_val: true}

  - {ep: [0, 1], lr: [0.0, 0.004]}
  - {ep: [1, 18], lr: [0.004, 0.0006]}
  - {ep: [18, 21], lr: [0.0006, 0.0]}
