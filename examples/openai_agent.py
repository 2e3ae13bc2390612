"""An agent of the OpenAI Agents SDK (pip install openai-agents) learns to use its tool on the built-in sums.

fastrl train --agent examples/openai_agent.py:run --steps 10 --prompts-per-step 4 --max-tokens 24 --lr 2e-5
"""

import agents
from openai import AsyncOpenAI

agents.set_tracing_disabled(True)  # or the SDK would send every episode to OpenAI
HINT = 'For 1 + 2, write <tool_call>{"name": "add", "arguments": {"a": 1, "b": 2}}</tool_call>'


@agents.function_tool
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


async def run(endpoint, problem):
    async with AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
        agent = agents.Agent(
            name="adder",
            instructions=HINT,
            model=agents.OpenAIChatCompletionsModel(endpoint.model, client),
            model_settings=agents.ModelSettings(tool_choice="required"),  # on the first turn
            tools=[add],
        )
        result = await agents.Runner.run(agent, problem.prompt)
    outputs = [str(item.output) for item in result.new_items if item.type == "tool_call_output_item"]
    return sum(0.5 for said in (outputs, [result.final_output.strip()]) if problem.columns["answer"] in said)
