extends: finished.yaml
model: {dropout: 0}
train: {steps: 4, max_restarts: 0}
evaluate: null
