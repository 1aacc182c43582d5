#!/bin/sh
# Prints how many NVIDIA GPUs this node has.
nvidia-smi -L 2>/dev/null | grep -c '^GPU ' || true
