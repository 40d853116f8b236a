"""Fine-tunes and scores a model on tasks. Each task and seed is a step of its own, called a trial."""
