# The 2018 recipe for 16 machines of 8 GPUs: ImageNet in 18 minutes.
# Published result (DAWNBench, V100s): 93.11% top-5 in 18:05, after 38 epochs.
machines: 16
gpus_per_machine: 8
target_top5: 93
trainer: {arch: resnet50, precision: fp16, init_bn0: true, no_bn_wd: true}
phases:
  - {ep: 0, sz: 128, bs: 64, trndir: -sz/160}
  - {ep: [0, 6], lr: [1.88, 3.76]}
  - {ep: 6, bs: 128, keep_dl: true}
  - {ep: 6, lr: 3.76}

  # No trndir: the record run read full-size images from here on.
  - {ep: 16, sz: 224, bs: 64}
  - {ep: 16, lr: 1.88}
  - {ep: 19, bs: 192, keep_dl: true}
  - {ep: 19, lr: 0.564}
  - {ep: 31, lr: 0.0564}

  - {ep: 37, sz: 288, bs: 128, min_scale: 0.5, rect_val: true}
  - {ep: 37, lr: 0.0376}
  - {ep: [38, 50], lr: 0.00376}
