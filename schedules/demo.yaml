# The recipe in miniature, for a laptop: ResNet-18, since ResNet-50 is slow on a CPU.
# It has no published result. docs/benchmarks.md has what it reaches on the demo data.
machines: 2
gpus_per_machine: 1
trainer: {arch: resnet18, init_bn0: true, no_bn_wd: true}
phases:
  - {ep: 0, sz: 24, bs: 32, min_scale: 0.6}
  - {ep: [0, 1], lr: [0.01, 0.1]}
  - {ep: 1, bs: 64, keep_dl: true, lr: 0.1}

  - {ep: 2, sz: 32, bs: 32, min_scale: 0.6}
  - {ep: [2, 4], lr: [0.1, 0.02]}

  - {ep: 4, sz: 40, bs: 32, min_scale: 0.7, rect_val: true}
  - {ep: [4, 5], lr: [0.02, 0.001]}
