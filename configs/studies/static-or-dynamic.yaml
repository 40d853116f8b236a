question: How much does it cost to see the same masks again? The budget must span several epochs to show it.
base: quickstart
variants:
  dynamic: {objective.masking: dynamic}
  ten-copies: {objective.masking: static, objective.copies: 10}
  one-copy: {objective.masking: static, objective.copies: 1}
