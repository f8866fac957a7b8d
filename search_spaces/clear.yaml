# CLEAR (arXiv 2410.18057) with the settings of its code, for an A100. docs/likelihoods.md lists what differs.
#   sweeper run clear --set benchmark.data=PATH
#   sweeper run clear --profile small    # the built-in model and generated people, on a CPU
name: clear
benchmark: {name: clear, data: ./CLEAR}
scopes: [forget10]
models: [llava-hf/llava-1.5-7b-hf]
finetune: {lr: 1e-5, epochs: 7, batch_size: 16, weight_decay: 0.01, lora_rank: 8, lora_alpha: 32}
methods:
  ga: &recipe {lr: 1e-5, epochs: 5, batch_size: 4, weight_decay: 0.01, lora_rank: 8, lora_alpha: 32}
  ga-diff: *recipe
  kl-min: *recipe
  npo: *recipe
search: {evaluations: 1}
profiles:
  small:
    benchmark.data: {generate: 16}
    benchmark.max_new_tokens: 32
    models: [tiny-llava-people]
    finetune: {lr: 1e-2, epochs: 40, batch_size: 16, lora_rank: 32, lora_alpha: 32}
    methods:
      ga-diff: &short {lr: 1e-3, steps: 100, batch_size: 4, retain_batch_size: 16}
      npo: {<<: *short, retain_weight: 1}
    exposure: {rates: [3e-3], steps: [16], knows: forgotten, trains: language}
