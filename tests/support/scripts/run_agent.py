"""Two turns with a tool by OpenAI's Agents SDK, which sends only what is new in each request."""

import asyncio
from typing import Literal

from agents import Agent, ModelSettings, Runner, function_tool, set_tracing_disabled
from openai import OpenAI

set_tracing_disabled(True)  # or it would send traces to OpenAI
asked = []


@function_tool
def weather(city: Literal["Paris", "Rome"]) -> str:
    """The weather in a city."""
    asked.append(city)
    return f"It is sunny in {city}."


async def main():
    # A model this small calls a tool only when it must.
    settings = ModelSettings(tool_choice="weather", temperature=0, max_tokens=48)
    agent = Agent(name="forecaster", model="vllm_model", tools=[weather], model_settings=settings)
    first = await Runner.run(agent, "How is the weather in Paris?", auto_previous_response_id=True)
    second = Runner.run_streamed(agent, "And in Rome?", previous_response_id=first.last_response_id)
    async for _ in second.stream_events():
        pass

    items = OpenAI().responses.input_items.list(second.last_response_id, order="asc")
    kinds = [getattr(item, "role", None) or item.type for item in items]
    print(asked, kinds, repr(first.final_output), repr(second.final_output))
    turn = ["user", "function_call", "function_call_output"]
    assert kinds == [*turn, "assistant", *turn]
    assert len(asked) == 2 and first.final_output and second.final_output


asyncio.run(main())
