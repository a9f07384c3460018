"""OpenAI's completions and chat completions, whose replies are lists of choices."""
