# One machine of 8 GPUs, 21 epochs from 96 to 288 px, after DAWNBench's cheapest entry.
# Source: Alibaba's entry of 2020, which reached 93% top-5 in 21:38 on 8 V100s with TensorFlow.
# The sizes, batches, peak learning rate, warm-up and momentum range are the entry's. It does not
# say how momentum moved; here it falls as the learning rate rises. This project has not
# reproduced its accuracy.
machines: 1
gpus_per_machine: 8
target_top5: 93
trainer:
  {arch: resnet50, precision: fp16, init_bn0: true, no_bn_wd: true, nesterov: true,
   cuda_graphs: true, fill_last_batch: true, val_every: 0}
phases:
  - {ep: 0, sz: 96, bs: 256, trndir: -sz/160}
  - {ep: 12, sz: 128, bs: 256, trndir: -sz/160}
  - {ep: 18, sz: 224, bs: 256, trndir: -sz/352}
  - {ep: 20, sz: 288, bs: 128, min_scale: 0.5, rect_val: true}

  - {ep: [0, 5], lr: [0.0, 1.2], momentum: [0.96, 0.90]}
  - {ep: [5, 21], lr: [1.2, 0.0001], momentum: [0.90, 0.96]}
