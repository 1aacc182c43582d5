# The 2018 recipe for 4 machines of 8 GPUs.
# Published result (DAWNBench, V100s): 93.01% top-5 in 29:42, after 29 epochs.
machines: 4
gpus_per_machine: 8
target_top5: 93
trainer: {arch: resnet50, precision: fp16, init_bn0: true, no_bn_wd: true}
phases:
  - {ep: 0, sz: 128, bs: 256, trndir: -sz/160}
  - {ep: [0, 6], lr: [2.0, 4.0]}
  - {ep: 6, sz: 128, bs: 512, keep_dl: true}
  - {ep: 6, lr: 4.0}
  - {ep: [11, 13], lr: [4.0, 2.0]}

  - {ep: 13, sz: 224, bs: 224, trndir: -sz/352, min_scale: 0.087}
  - {ep: 13, lr: 1.75}
  - {ep: [16, 24], lr: [1.75, 0.175]}
  - {ep: [24, 28], lr: [0.175, 0.0175]}

  - {ep: 28, sz: 288, bs: 128, min_scale: 0.5, rect_val: true}
  - {ep: [28, 30], lr: [0.01, 0.001]}
