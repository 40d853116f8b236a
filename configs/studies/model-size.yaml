question: For the same FLOPs, is a larger model on fewer tokens better?
base: quickstart
budget: flops
vary:
  model.size: [tiny, mini, small]
