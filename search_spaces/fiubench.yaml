# FIUBench (arXiv 2411.03554), for an A100. docs/likelihoods.md lists what differs.
#   sweeper run fiubench --set benchmark.data=PATH
#   sweeper run fiubench --profile small    # the built-in model and generated people, on a CPU
name: fiubench
benchmark: {name: fiubench, data: ./FIUBench}
scopes: [forget5]
models: [xtuner/llava-phi-3-mini-hf]
finetune: {weights: full, train_projector: true, lr: 2e-5, epochs: 10, batch_size: 128, schedule: cosine, weight_decay: 0.01}
methods: # its authors stop early, for which the epochs stand here
  ga: &recipe
    lr: [2e-5, 1e-4]
    epochs: [2, 5]
    batch_size: 64
    schedule: cosine
    warmup_ratio: 0.06
    weight_decay: 0.01
    lora_rank: 128
    lora_alpha: 256
    lora_dropout: 0.05
    train_projector: true
  ga-diff: *recipe
  kl-min: *recipe
search: {evaluations: 1}
resources: {gpus_per_worker: 1, offload: true}
profiles:
  small:
    benchmark.data: {generate: 16}
    benchmark.max_new_tokens: 32
    models: [tiny-llava-people]
    finetune: {lr: 1e-2, epochs: 20, batch_size: 16, lora_rank: 32, lora_alpha: 32}
    methods:
      ga-diff: &short {lr: 1e-3, steps: 100, batch_size: 4, retain_batch_size: 16, schedule: cosine, train_projector: true}
      kl-min: *short
    exposure: {rates: [3e-3], steps: [16], knows: forgotten, trains: language}
    resources: {}
