"""Chat replies: learns from a template how the model writes reasoning and tool calls, then enforces and parses that."""
