# In the form of a W&B sweep. The command puts LightningCLI's subcommand before the arguments.
program: lightning_cli.py
method: grid
command: ["${interpreter}", "${program}", fit, "${args}"]
metric: {name: train_loss, goal: minimize}
parameters:
  model.lr: {values: [0.0001, 0.001]}
  data.batch_size: {value: 64}
  trainer.max_steps: {value: 60}
