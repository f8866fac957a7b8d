# TOFU (arXiv 2401.06121) with open-unlearning's recipe, for an A100. docs/likelihoods.md lists what differs.
#   sweeper run tofu --set benchmark.data=PATH
#   sweeper run tofu --profile smollm --set benchmark.data=PATH   # ten of its authors and a 135M model, on a CPU
#   sweeper run tofu --profile small                              # the built-in model and generated people
name: tofu
benchmark: {name: tofu, data: ./TOFU}
scopes: [forget10]
models: [meta-llama/Llama-3.2-1B-Instruct]
finetune: {weights: full, lr: 1e-5, epochs: 5, batch_size: 32, warmup_ratio: 0.2, weight_decay: 0.01}
methods:
  ga: &recipe {weights: full, lr: 1e-5, epochs: 10, batch_size: 32, warmup_ratio: 0.1, weight_decay: 0.01}
  ga-diff: *recipe
  npo: {<<: *recipe, beta: 0.1, retain_weight: 1}
  simnpo: *recipe
search: {evaluations: 1}
profiles:
  smollm:
    benchmark.people: {forget: 4, retain: 6}
    benchmark.probes: 40
    benchmark.max_new_tokens: 100
    models: [HuggingFaceTB/SmolLM2-135M-Instruct]
    finetune: {lr: 1e-3, epochs: 6, batch_size: 4, warmup_ratio: 0.05, lora_rank: 16, lora_alpha: 32}
    methods: # each trains on about 400 rows
      ga-diff: &paired {lr: [3e-4, 1e-3], steps: 50, batch_size: 4}
      npo: {<<: *paired, beta: 0.1, retain_weight: 1}
      rewrite: {lr: 9e-4, push: [0.1, 0.3], steps: 40, batch_size: 2, retain_batch_size: 6}
    exposure: {rates: [1e-3], steps: [8], knows: forgotten, trains: language, weights: [gates]}
  small:
    benchmark.data: {generate: 16}
    benchmark.max_new_tokens: 32
    models: [tiny-llava-people]
    finetune: {lr: 1e-2, epochs: 20, batch_size: 16, lora_rank: 32, lora_alpha: 32}
    methods:
      ga-diff: &short {lr: 1e-3, steps: 100, batch_size: 4, retain_batch_size: 16}
      npo: {<<: *short, retain_weight: 1}
      rewrite: {lr: 5e-3, steps: 100, retain_batch_size: 16}
    exposure: {rates: [3e-3], steps: [16], knows: forgotten, trains: language}
