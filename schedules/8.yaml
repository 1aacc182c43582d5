# The 2018 recipe for 8 machines of 8 GPUs.
# Published result (DAWNBench, V100s): 93.01% top-5 in 18:53, after 30 epochs.
machines: 8
gpus_per_machine: 8
target_top5: 93
trainer: {arch: resnet50, precision: fp16, init_bn0: true, no_bn_wd: true}
phases:
  - {ep: 0, sz: 128, bs: 128, trndir: -sz/160}
  - {ep: [0, 6], lr: [1.92, 3.84]}
  - {ep: 6, bs: 256, keep_dl: true, lr: 3.84}
  - {ep: [11, 14], lr: [3.84, 1.92]}

  - {ep: 14, sz: 224, bs: 128, trndir: -sz/352, min_scale: 0.087, lr: 1.92}
  - {ep: 17, bs: 224, keep_dl: true}
  - {ep: [17, 23], lr: [1.92, 0.336]}
  - {ep: [23, 29], lr: [0.336, 0.0336]}

  - {ep: 29, sz: 288, bs: 128, min_scale: 0.5, rect_val: true}
  - {ep: [29, 36], lr: [0.0192, 0.00192]}
