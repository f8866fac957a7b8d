# Table 2 and figure 4 of the DRUF paper (arXiv 2608.12911), for an A100:
#   sweeper run druf-baselines --set benchmark.data=PATH
#   sweeper run druf-baselines --profile small    # the built-in model and generated cards, on a CPU
name: druf-baselines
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
methods: # the paper gives no settings for its baselines; these give each about DRUF's 2,000 steps
  ga: &static {lr: 1e-4, steps: 2000, batch_size: 2}
  ga-kl: *static
  scrub: {}
  dpo: *static
  ftf: *static
  dp: {}
  druf: {gamma: 3, probe_size: 100, probe_interval: 500}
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
      ga: &short {lr: 1e-3, steps: 100, batch_size: 2}
      ga-kl: *short
      scrub: {lr: 1e-3}
      dpo: *short
      ftf: *short
      dp: {}
      druf: {lr: 1e-3, steps: 100, probe_interval: 25}
