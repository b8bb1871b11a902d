"""Runs a tool loop on each API, whole and streamed, with the tiny agent. Arguments: URL and key."""

import json
import sys

import anthropic
import openai

url, key = sys.argv[1:]
gpt = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)
claude = anthropic.Anthropic(base_url=url, api_key=key, max_retries=0)
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
QUESTION = {"role": "user", "content": "read both notes"}
REASONING = "Two reads at once."
ARGUMENTS = [{"path": "a.txt"}, {"path": "b.txt"}]


def chat(streams):
    tools = [{"type": "function", "function": {"name": "read_file", "parameters": SCHEMA}}]

    def ask(messages):
        request = {"model": "tiny", "messages": messages, "tools": tools}
        if not streams:
            return gpt.chat.completions.create(**request).choices[0]
        with gpt.chat.completions.stream(**request) as stream:
            return stream.get_final_completion().choices[0]

    choice = ask([QUESTION])
    calls = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", REASONING)
    assert [json.loads(call.function.arguments) for call in calls] == ARGUMENTS
    results = [{"role": "tool", "tool_call_id": call.id, "content": "a note"} for call in calls]
    return ask([QUESTION, choice.message, *results]).message.content


def responses(streams):
    tools = [{"type": "function", "name": "read_file", "parameters": SCHEMA}]

    def ask(items):
        request = {"model": "tiny", "input": items, "tools": tools}
        if not streams:
            return gpt.responses.create(**request)
        with gpt.responses.stream(**request) as stream:
            return stream.get_final_response()

    reasoning, *calls = output = ask([QUESTION]).output
    assert reasoning.content[0].text == REASONING
    assert [json.loads(call.arguments) for call in calls] == ARGUMENTS
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "a note"}
        for call in calls
    ]
    return ask([QUESTION, *output, *results]).output_text


def messages(streams):
    tools = [{"name": "read_file", "input_schema": SCHEMA}]

    def ask(turns):
        request = {"model": "tiny", "messages": turns, "tools": tools}
        if streams:
            with claude.messages.stream(**request, max_tokens=500) as stream:
                message = stream.get_final_message()
        else:
            message = claude.messages.create(**request, max_tokens=500)
        prompt_tokens = message.usage.input_tokens + message.usage.cache_read_input_tokens
        assert claude.messages.count_tokens(**request).input_tokens == prompt_tokens
        return message

    message = ask([QUESTION])
    thinking, *calls = message.content
    assert (message.stop_reason, thinking.thinking) == ("tool_use", REASONING)
    assert [call.input for call in calls] == ARGUMENTS
    results = [{"type": "tool_result", "tool_use_id": c.id, "content": "a note"} for c in calls]
    turns = [
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": results},
    ]
    return ask([QUESTION, *turns]).content[-1].text


for loop in (chat, responses, messages):
    for streams in (False, True):
        assert loop(streams) == "All done.", (loop, streams)

try:
    claude.with_options(api_key="wrong").messages.count_tokens(model="tiny", messages=[QUESTION])
    sys.exit("a wrong key was accepted")
except anthropic.AuthenticationError as error:
    assert error.body["error"]["type"] == "authentication_error"
