# The whole matrix of IDUnlearn-Bench (arXiv 2609.33481): 6 models × 9 configurations × 2 scopes.
#   sweeper run idunlearn-paper --set benchmark.data=PATH
# MMUN trains full weights. The larger models shard them over two GPUs of 80 GB, as the paper had, and with
# `--profile a100` all models do. `sweeper plan` gives the host memory that this takes.
name: idunlearn-paper
benchmark:
  name: idunlearn
  data: ./IDUnlearn-Bench
scopes: [forget-1, forget-5] # the release names no forget list, so these people are not the paper's
models: # table 7
  - {name: Qwen/Qwen3-VL-2B-Instruct, dtype: bf16}
  - {name: Qwen/Qwen3-VL-4B-Instruct, dtype: bf16}
  - {name: Qwen/Qwen3-VL-8B-Instruct, dtype: bf16, resources: &sharded {workers: 2, zero_stage: 3}}
  - {name: liuhaotian/llava-v1.5-7b, dtype: fp16, resources: *sharded}
  - {name: liuhaotian/llava-v1.5-13b, dtype: fp16, resources: *sharded}
  - {name: meta-llama/Llama-3.2-11B-Vision-Instruct, dtype: bf16, resources: *sharded}
finetune: # table 8
  epochs: 10
  lr: 5e-5
  batch_size: 1
  lora_rank: 16
  lora_alpha: 16
  lora_dropout: 0.05
  patience: 2
  min_delta: 1e-4
  min_epochs: 3
methods: # table 9: one epoch at batch 1, with a linear schedule
  ga: {lr: 2e-5}
  ga-diff: {lr: 2e-5}
  kl-min: {lr: 2e-5}
  npo: {lr: 2e-5, beta: 0.4, reference: retrain}
  manu: {prunes: outputs, iterations: 1} # the paper gives no count, and 1 is the default of MANU's code
  mmun-lang: {lr: 1e-5, weights: full}
  mmun-vis: {lr: 1e-5, weights: full}
  mmun-both: {lr: 1e-5, weights: full}
  r2mu: {}
search: {evaluations: 1}
select: {by: leak} # as the paper compares
exposure: {count: false}
resources:
  gpus_per_worker: 1
  gradient_checkpointing: true
  offload: true # Adam's state for full weights goes to the CPU's memory
  checkpoint_interval: 1e6 # in effect none: writing one for full weights would triple the CPU's memory
profiles:
  a100:
    resources.workers: 2
    resources.zero_stage: 3
