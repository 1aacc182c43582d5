# The 2018 recipe for one machine of 8 GPUs.
# Published result: none on AWS. A third party's DAWNBench entry, on 8 V100s in Azure, changes
# phase at the same epochs and reached 93.02% top-5 in 1:42:23.
machines: 1
gpus_per_machine: 8
target_top5: 93
trainer: {arch: resnet50, precision: fp16, init_bn0: true, no_bn_wd: true}
phases:
  - {ep: 0, sz: 128, bs: 512, trndir: -sz/160}
  - {ep: [0, 7], lr: [1.0, 2.0]}
  - {ep: [7, 13], lr: [2.0, 0.25]}

  - {ep: 13, sz: 224, bs: 224, trndir: -sz/352, min_scale: 0.087}
  - {ep: [13, 22], lr: [0.4375, 0.04375]}
  - {ep: [22, 25], lr: [0.04375, 0.004375]}

  - {ep: 25, sz: 288, bs: 128, min_scale: 0.5, rect_val: true}
  - {ep: [25, 28], lr: [0.0025, 0.00025]}
