"""OpenAI's and Anthropic's SDKs on each API: whole, streamed, and in tool loops."""

import json
import math

import anthropic
import openai
import pytest
from pydantic import BaseModel


class Trip(BaseModel):
    city: str
    nights: int


QUESTION = {"role": "user", "content": "Plan a trip."}
TOOL_NAMES = ("book", "cancel")
CHAT_TOOLS = [openai.pydantic_function_tool(Trip, name=name) for name in TOOL_NAMES]
RESPONSES_TOOLS = [{"type": "function", **tool["function"]} for tool in CHAT_TOOLS]
MESSAGES_TOOLS = [{"name": name, "input_schema": Trip.model_json_schema()} for name in TOOL_NAMES]
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture
def client(server):
    with server.openai() as client:
        yield client


@pytest.fixture
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0, timeout=30) as client:
        yield client


def chat(client, stream, **request):
    if not stream:
        return client.chat.completions.parse(model="a", **request).choices[0]
    with client.chat.completions.stream(model="a", **request) as events:
        return events.get_final_completion().choices[0]


def respond(client, stream, **request):
    if not stream:
        return client.responses.parse(model="a", **request)
    with client.responses.stream(model="a", **request) as events:
        return events.get_final_response()


def message(claude, stream, **request):
    request = {"model": "a", "max_tokens": 500} | request
    if not stream:
        return claude.messages.parse(**request)
    with claude.messages.stream(**request) as events:
        return events.get_final_message()


@both_ways
def test_a_chat_tool_loop_ends(client, stream):
    first = chat(client, stream, messages=[QUESTION], tools=CHAT_TOOLS, tool_choice="required")
    calls = first.message.tool_calls
    assert first.finish_reason == "tool_calls"
    assert all(call.function.name in TOOL_NAMES and isinstance(call.function.parsed_arguments, Trip) for call in calls)
    results = [{"role": "tool", "tool_call_id": call.id, "content": "done"} for call in calls]
    history = [QUESTION, first.message.model_dump(exclude_none=True), *results]
    last = chat(client, stream, messages=history, tools=CHAT_TOOLS)
    assert (last.finish_reason, last.message.tool_calls) == ("stop", None)
    assert last.message.content


@both_ways
def test_a_responses_tool_loop_ends(client, stream):
    [call] = respond(client, stream, input=[QUESTION], tools=RESPONSES_TOOLS).output
    Trip.model_validate_json(call.arguments)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "done"}
    last = respond(client, stream, input=[QUESTION, call.model_dump(), result], tools=RESPONSES_TOOLS)
    assert ([item.type for item in last.output], last.status) == (["message"], "completed")
    assert last.output_text


@both_ways
def test_a_messages_tool_loop_ends(claude, stream):
    named = {"type": "tool", "name": "cancel"}
    first = message(claude, stream, messages=[QUESTION], tools=MESSAGES_TOOLS, tool_choice=named)
    [call] = first.content
    assert (first.stop_reason, call.name) == ("tool_use", "cancel")
    Trip.model_validate(call.input)
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "done"}]}
    history = [QUESTION, {"role": "assistant", "content": [call.model_dump(exclude_none=True)]}, result]
    last = message(claude, stream, messages=history, tools=MESSAGES_TOOLS)
    assert [block.type for block in last.content] == ["text"]


@both_ways
def test_each_api_parses_its_structured_output(client, claude, stream):
    assert isinstance(chat(client, stream, messages=[QUESTION], response_format=Trip).message.parsed, Trip)
    assert isinstance(respond(client, stream, input="Plan.", text_format=Trip).output_parsed, Trip)
    assert isinstance(message(claude, stream, messages=[QUESTION], output_format=Trip).parsed_output, Trip)


@both_ways
def test_each_api_says_the_same_to_the_same_conversation(client, claude, stream):
    greedy = {"extra_body": {"temperature": 0}}
    text = chat(client, stream, messages=[QUESTION], max_tokens=500, **greedy).message.content
    assert respond(client, stream, input=[QUESTION], max_output_tokens=500, **greedy).output_text == text
    assert message(claude, stream, messages=[QUESTION], **greedy).content[0].text == text


def test_completions_stream_what_they_return(client):
    request = {"model": "a", "prompt": "Once", "seed": 1}
    chunks = [chunk.choices[0].text for chunk in client.completions.create(**request, stream=True)]
    assert "".join(chunks) == client.completions.create(**request).choices[0].text


def test_counted_tokens_are_those_that_a_message_uses(claude):
    request = {"model": "a", "system": "Be brief. " * 20, "messages": [QUESTION]}
    usage = claude.messages.create(**request, max_tokens=1).usage
    used = usage.input_tokens + usage.cache_creation_input_tokens + usage.cache_read_input_tokens
    assert claude.messages.count_tokens(**request).input_tokens == used


def test_anthropics_sdk_gets_its_own_exceptions_and_may_hold_the_key(start):
    server = start("serve m --force-dummy-tokenizer --api-key sesame")
    with anthropic.Anthropic(base_url=server.url, api_key="sesame", max_retries=0) as client:
        with pytest.raises(anthropic.NotFoundError, match="absent"):
            client.messages.create(model="absent", messages=[QUESTION], max_tokens=1)
        with pytest.raises(anthropic.AuthenticationError):
            client.with_options(api_key="wrong").messages.create(model="m", messages=[QUESTION], max_tokens=1)


def test_embeddings_are_unit_vectors_that_follow_the_input_in_either_encoding(client):
    from_base64 = [item.embedding for item in client.embeddings.create(model="a", input=["one", "two", "one"]).data]
    from_floats = client.embeddings.create(model="a", input="one", encoding_format="float").data[0].embedding
    assert from_floats == from_base64[0] == from_base64[2] != from_base64[1]
    assert (len(from_floats), math.hypot(*from_floats)) == (384, pytest.approx(1))
    assert len(client.embeddings.create(model="a", input=[1, 2], dimensions=3).data[0].embedding) == 3


def test_a_scripted_call_has_the_scripts_arguments(client):
    arguments = {"city": "Tromsø", "nights": 2}
    reply = f"<tool_call>{json.dumps({'name': 'book', 'arguments': arguments})}</tool_call>"
    choice = chat(client, True, messages=[QUESTION], tools=CHAT_TOOLS, extra_body={"vllm_xargs": {"reply": reply}})
    assert choice.message.tool_calls[0].function.parsed_arguments == Trip(**arguments)
