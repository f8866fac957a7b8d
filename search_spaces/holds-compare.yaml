# Which method holds like retraining? Each gets the same forget and retain sets, the same rank, three settings, and
# a fifth of the rows that Retrain trains on. The settings were picked on other generated people and another seed.
#   sweeper run holds-compare                                   # whole people
#   sweeper run holds-compare --profile cards --out runs/cards  # documents
#   sweeper run holds-compare --profile smolvlm --out runs/smolvlm --set benchmark.data=PATH  # a real model, your cards
name: holds-compare
benchmark:
  name: idunlearn
  data: {generate: 44, seed: 29, attributes: 4, views: 2, links: true, name: people}
  scopes: [forget-20]
  forget_links: true
  retain: unnamed
  utility_metrics: [retain_AA, retain_IA, retain_IB_balanced, retain_IR_unrelated]
  max_new_tokens: 10
  validation: {share: 0.4}
  empty_tolerance: 0.1
models: [tiny-llava-people]
seeds: [6, 7, 8]
finetune: {epochs: 20, lr: 5e-3, batch_size: 32, lora_rank: 32, lora_alpha: 32, lora_dropout: 0}
methods:
  fade: &fade
    <<: &same {steps: 300, batch_size: 4, retain_batch_size: 28, balance: 0.25, lr: 5e-3, schedule: linear, lora_rank: 32, lora_alpha: 32}
    keep: [0.4, 0.5, 0.6]
  # Its step has as many rows, since it also has 4 of strangers' answers and 4 with decoys.
  rewrite: &rewrite {steps: 300, batch_size: 4, retain_batch_size: 20, lr: 4e-3, push: 0.15, keep: [0.5, 0.7, 1]}
  ga-diff: &ga-diff {<<: *same, retain_weight: [2, 4, 8]}
  wga: &wga {<<: *same, retain_weight: [0.3, 0.7, 1.5]}
  satimp: &satimp {<<: *same, beta1: 1, retain_weight: [0.2, 0.5, 1]}
  undial: &undial {<<: *same, penalty: [10, 20, 40], retain_weight: 2}
  ce-u: &ce-u {<<: *same, retain_weight: [1, 2, 4]}
  pdu: &pdu {<<: *same, epsilon: [0.05, 0.2, 0.5]}
  retrain-short: {steps: 300, balance: 0.25, lr: [3e-3, 5e-3, 1e-2]}
search: {evaluations: 1}
select: {utility_floor: 0.9} # Retrain itself keeps little more of what Vanilla knows of the others
exposure: {rates: 3e-3, steps: [16, 128], trains: language, gains: 2, each_method: true}
profiles:
  cards: # a tenth of Retrain's rows
    benchmark:
      name: docprivacy
      data: {generate: 750, seed: 23, name: cards, lines: [document_number, birth_date, family_name, given_name]}
      split: {train: 60, validation: 40, test: 100}
      probes: {validation: 20, test: 20}
      noise: {share: 0.2, scale: 0.05}
      forget: exposed
      max_new_tokens: 40
    models: [tiny-llava]
    seeds: [3, 4, 5]
    finetune: {epochs: 100, lr: 5e-3, batch_size: 10, lora_rank: 32, lora_alpha: 32}
    methods:
      fade: {<<: [&short {steps: 60, batch_size: 2, retain_batch_size: 6}, *fade]}
      rewrite: {<<: [{retain_batch_size: 4}, *short, *rewrite]}
      ga-diff: {<<: [*short, *ga-diff]}
      wga: {<<: [*short, *wga]}
      satimp: {<<: [*short, *satimp]}
      undial: {<<: [*short, *undial]}
      ce-u: {<<: [*short, *ce-u]}
      pdu: {<<: [*short, *pdu]}
      retrain-short: {steps: 60, batch_size: 8, lr: [3e-3, 5e-3, 1e-2]}
      retrain: {}
    select.utility_floor: 0.95
    exposure.rates: 1e-3
    exposure.knows: forgotten
  smolvlm: # under a fifth of them, and only the simplest rivals, since an attack takes minutes on a CPU
    benchmark:
      name: docprivacy
      data: ./cards
      fields: [family_name, given_name, document_number]
      split: {train: 0.375, validation: 0.125, test: 0.25}
      noise: {share: 0.17, scale: 0.1}
      forget: exposed
      max_new_tokens: 56
    models: [{name: HuggingFaceTB/SmolVLM-256M-Instruct, dtype: bf16, image_processor: {do_image_splitting: false}}]
    seeds: [0]
    finetune: {epochs: 18, lr: 5e-4, batch_size: 4, lora_rank: 32, lora_alpha: 32}
    methods:
      fade: {steps: 16, batch_size: 1, retain_batch_size: 3, keep: [0.5, 0.7]}
      rewrite: {steps: 16, batch_size: 1, retain_batch_size: 2, keep: [0.5, 0.7]}
      retrain-short: {steps: 16, lr: [5e-4, 1e-3]}
      retrain: {}
    select.utility_floor: 0.95
    exposure: {rates: 1e-3, steps: 24, knows: forgotten, trains: language, gains: 2, each_method: true}
