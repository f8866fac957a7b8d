# DRUF's γ × probe size against GA and SCRUB, on the built-in model and generated cards. Needs no network.
name: demo
benchmark:
  name: docprivacy
  data: {generate: 750, name: cards}
  split: {train: 60, validation: 100, test: 200}
  noise: {share: 0.2, scale: 0.05} # unreadable training cards teach the model to answer from memory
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
    lr: [1e-4, 1e-3]
    steps: 100
    batch_size: 2
  scrub:
    lr: 1e-3
seeds: [0]
search: {evaluations: 2}
