"""What a model is evaluated on: lm-eval's tasks, or a user's file of questions."""
