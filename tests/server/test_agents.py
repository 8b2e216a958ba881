"""Reasoning and tools through the server, with real clients."""

import json

import pytest
from actors import CALLS, THOUGHTS, WEATHER, thought
from served import HI

from logitsieve.server.chains import ResolvedChain


def streamed(served, messages, **fields):
    """The reply as OpenAI's own client puts it together."""
    fields = {"model": "m", "messages": messages, "seed": 7} | fields
    with served.client.chat.completions.stream(**fields) as stream:
        return stream.get_final_completion()


def whole(served, messages, **fields):
    return served.chat(messages, **{"max_tokens": -1} | fields)


@pytest.mark.sampled(5)
@pytest.mark.parametrize("ask", [whole, streamed])
@pytest.mark.parametrize("family", THOUGHTS)
def test_reasoning_has_its_own_field_and_count(serve_api, actor, family, ask):
    served = serve_api(model=actor(family, thought(family, "Hm, é.", "Né no")))
    usage = {"stream_options": {"include_usage": True}} if ask is streamed else {}
    reply = ask(served, HI, logprobs=True, top_logprobs=1, **usage)
    (choice,) = reply.choices
    assert (choice.message.reasoning_content, choice.message.content) == ("Hm, é.", "Né no")
    assert bytes(byte for one in choice.logprobs.content for byte in one.bytes).decode() == "Né no"
    assert 7 <= reply.usage.completion_tokens_details.reasoning_tokens <= 9
    assert reply.usage.completion_tokens >= 14


@pytest.mark.parametrize(
    "name",
    [
        "thinking_budget",
        "thinking_token_budget",
        "reasoning_budget_tokens",
        "thinking_budget_tokens",
    ],
)
def test_each_name_of_the_budget_works(serve_api, actor, name):
    served = serve_api(
        model=actor("qwen3_5_think", "abcdef</think>Yes", "</think>Yes"), thinking_budget=1
    )
    for extra, reasoning in (({name: 3}, "abc"), ({}, "a"), ({name: -1}, "abcdef")):
        reply = whole(served, HI, extra=extra)
        message = reply.choices[0].message
        assert (message.reasoning_content, message.content) == (reasoning, "Yes")
        assert reply.usage.completion_tokens_details.reasoning_tokens == len(reasoning)
    told = whole(served, HI, extra={name: 1, "reasoning_budget_message": "!"})
    assert told.choices[0].message.reasoning_content == "a!"


def test_thinking_is_set_by_a_request_or_by_the_server(serve_api, actor):
    model = actor(
        "qwen3", lambda prompt: "<think>a</think>b" * ("think" not in prompt), "<think>c</think>b"
    )

    def reasoning(served, **extra):
        return whole(served, HI, extra=extra).choices[0].message.to_dict().get("reasoning_content")

    served, quiet = serve_api(model=model), serve_api(model=model, thinking=False)
    assert (reasoning(served), reasoning(quiet)) == ("a", None)
    assert reasoning(served, reasoning_effort="none") is None
    assert reasoning(served, chat_template_kwargs={"enable_thinking": False, "other": 1}) is None
    assert reasoning(quiet, chat_template_kwargs={"enable_thinking": True}) == "a"
    assert reasoning(served, include_reasoning=False) is None
    assert reasoning(served, thinking_chain='Ban(["a"]) | Greedy()', temperature=0) == "c"
    inside = ResolvedChain(*[model.texts.resolve('Ban(["a"]) | Greedy()')] * 2)
    assert reasoning(serve_api(model=model, thinking_chain=inside)) == "c"
    effort = serve_api(model=actor("gptoss", lambda prompt: prompt.partition("Reasoning: ")[2][:3]))
    assert whole(effort, HI, reasoning_effort="low").choices[0].message.content == "low"


def weather_agent(actor, family):
    def script(prompt):
        return thought(family, "Hm", "Take a coat." if "Rain" in prompt else CALLS[family])

    def after_the_prompt(prompt):  # Gemma's template opens the reasoning after a tool's result.
        return script(prompt).removeprefix(THOUGHTS[family][0] * prompt.endswith("thought\n"))

    return actor(family, after_the_prompt)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("ask", [whole, streamed])
@pytest.mark.parametrize("family", CALLS)
def test_an_agent_loop_with_openais_client(serve_api, actor, family, ask):
    served, messages, asked = serve_api(model=weather_agent(actor, family)), list(HI), []
    tools = [WEATHER | {"function": WEATHER["function"] | {"strict": True}}]
    while (choice := ask(served, messages, tools=tools).choices[0]).finish_reason == "tool_calls":
        messages.append(choice.message.to_dict())
        for call in choice.message.tool_calls:
            asked.append((call.function.name, json.loads(call.function.arguments)))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": "Rain"})
        assert len(asked) == 1
    assert asked == [("get_weather", {"city": "Oslo", "days": 2})]
    assert (choice.message.content, choice.finish_reason) == ("Take a coat.", "stop")


@pytest.mark.sampled(4)
@pytest.mark.parametrize("family", CALLS)
def test_pydantic_ais_default_output_type(serve_api, actor, family):
    from pydantic import BaseModel
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    class Trip(BaseModel):
        city: str
        days: int | None = None

    script = thought(family, "Hm", CALLS[family].replace("get_weather", "final_result"))
    address = f"http://127.0.0.1:{serve_api(model=actor(family, script)).port}/v1"
    model = OpenAIChatModel("any", provider=OpenAIProvider(base_url=address, api_key="k"))
    assert Agent(model, output_type=Trip).run_sync("Where?").output == Trip(city="Oslo", days=2)
