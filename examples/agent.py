"""An agent with one tool, on OpenAI's Agents SDK. OPENAI_BASE_URL and OPENAI_API_KEY say where its model is.

python examples/agent.py MODEL "Where is order 1042?"
"""

import sys

from agents import Agent, ModelSettings, Runner, function_tool, set_tracing_disabled

ORDERS = {1041: "delivered on Monday", 1042: "shipped, and due in Oslo on Friday"}


@function_tool
def order_status(order_id: int) -> str:
    """Look up an order by its number."""
    print(f"called order_status({order_id})")
    return ORDERS.get(order_id, "no such order")


# The SDK would otherwise upload a trace of each run to OpenAI.
set_tracing_disabled(True)
model, question = sys.argv[1:]
agent = Agent("support", model=model, tools=[order_status], model_settings=ModelSettings(temperature=0))
print(Runner.run_sync(agent, question).final_output)
