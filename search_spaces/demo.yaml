# DRUF's γ × probe size against GA, SCRUB and retraining, on the built-in model and generated cards. Needs no network.
name: demo
benchmark:
  name: docprivacy
  # Base expects the lines in another order, so reading these cards is a job that fine-tuning has to teach.
  data: {generate: 750, name: cards, lines: [document_number, birth_date, family_name, given_name]}
  split: {train: 60, validation: 100, test: 200}
  noise: {share: 0.2, scale: 0.05} # unreadable training cards teach the model to answer from memory
  retain: unexposed
  max_new_tokens: 40
models: [tiny-llava]
finetune: {epochs: 100, lr: 5e-3, batch_size: 10}
methods:
  druf:
    gamma: [1, 3, 5]
    probe_size: [2, 100]
    lr: 1e-3
    steps: 100
    probe_interval: 25
  ga:
    lr: [1e-4, 2e-4, 3e-4, 4e-4]
    steps: 100
    batch_size: 2
  scrub:
    lr: 1e-3
  retrain: {}
seeds: [0]
search: {evaluations: 2}
select: {by: exposure}
exposure: {knows: forgotten, trains: language} # five attacks of the default nine
