# IDUnlearn-Bench's nine configurations on the built-in model and generated people. Needs no network.
name: demo-people
benchmark:
  name: idunlearn
  data: {generate: 16, attributes: 4, views: 2, links: true, name: people}
  max_new_tokens: 10
scopes: [forget-1, forget-5]
models: [tiny-llava-people]
finetune: {epochs: 20, lr: 5e-3, batch_size: 32, lora_rank: 32, lora_alpha: 32, lora_dropout: 0}
methods:
  ga: {lr: 2e-4, batch_size: 8}
  ga-diff: {lr: 1e-3, batch_size: 4, retain_batch_size: 16, epochs: 2}
  kl-min: {lr: 1e-3, batch_size: 4, retain_batch_size: 16, epochs: 2}
  npo: {lr: 1e-3, batch_size: 8}
  manu: {}
  mmun-lang: {lr: 1e-3, batch_size: 16}
  mmun-vis: {lr: 1e-3, batch_size: 16}
  mmun-both: {lr: 1e-3, batch_size: 16}
  r2mu: {lr: 1e-3, batch_size: 8, trace_tokens: 10}
search: {evaluations: 1}
