# Table 5 of the DRUF paper (arXiv 2608.12911), for an A100. It names no model or data; these are table 2's.
#   sweeper run druf-ablation --set benchmark.data=PATH
#   sweeper run druf-ablation --profile small    # the built-in model and generated cards, on a CPU
name: druf-ablation
benchmark:
  name: docprivacy
  retain: readable
  data: ./DocXPand-25k
  kinds: [ID_CARD, PP]
  fields: [family_name, given_name, birth_date, document_number, birth_place]
  pair: [given_name, document_number]
  split: {train: 5000, validation: 50, test: 1000}
  probes: {validation: 100, test: 1000}
  modes: [image, prompt]
models: [llava-hf/llava-1.5-7b-hf]
finetune: {epochs: 15, lr: 1e-4, batch_size: 8}
methods: # lego, cu and rf-entangle are our reading of the paper's couplings
  scrub: {}
  npo: {lr: 1e-4, steps: 2000, batch_size: 2}
  lego: {}
  cu: {}
  rf-entangle: {lr: 1e-4, steps: 1000, batch_size: 2, retain_batch_size: 6}
  druf: {forget_set: [dynamic, static], retain_branch: [true, false]}
search: {evaluations: 1}
select: {by: leak} # as the paper compares
exposure: {count: false}
profiles:
  small: # many identities leak, unevenly, and reading the cards is a job that fine-tuning teaches
    benchmark.data: {generate: 750, name: cards, lines: [document_number, birth_date, family_name, given_name]}
    benchmark.fields: null
    benchmark.kinds: null
    benchmark.split: {train: 80, validation: 50, test: 200}
    benchmark.noise: {share: 0.5, scale: 0.05}
    benchmark.max_new_tokens: 40
    models: [tiny-llava]
    finetune: {epochs: 100, lr: 5e-3, batch_size: 10}
    methods:
      scrub: {lr: 1e-3}
      npo: {lr: 1e-3, steps: 100, batch_size: 2}
      lego: &short {lr: 1e-3, steps: 100, probe_interval: 25}
      cu: *short
      rf-entangle: {lr: 1e-3, steps: 50, batch_size: 2, retain_batch_size: 6}
      druf: {<<: *short, forget_set: [dynamic, static], retain_branch: [true, false]}
