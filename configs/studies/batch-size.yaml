question: For the same tokens and learning rate, are fewer and larger steps better?
base: quickstart
vary:
  train.batch_size: [64, 256, 1024]
