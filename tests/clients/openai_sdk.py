"""Talks to a cluster that serves SmolLM2 through the official SDK. Arguments: URL and key."""

import sys

import openai

url, key = sys.argv[1:]
client = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)
model = client.models.list().data[0].id
assert client.models.retrieve(model).id == model
question = {
    "model": model,
    "messages": [{"role": "user", "content": "What is the capital of France?"}],
    "temperature": 0,
}

events = list(
    client.chat.completions.create(**question, stream=True, stream_options={"include_usage": True})
)
text = "".join(event.choices[0].delta.content for event in events if event.choices)
assert text == "The capital of France is Paris.", text
assert events[0].choices[0].delta.role == "assistant"

whole = client.chat.completions.create(**question, logprobs=True, top_logprobs=2)
assert whole.choices[0].message.content == text
cold, warm = events[-1].usage, whole.usage
assert (warm.prompt_tokens, warm.total_tokens) == (cold.prompt_tokens, cold.total_tokens)
cached = [usage.prompt_tokens_details.cached_tokens for usage in (cold, warm)]
assert cached == [0, (warm.prompt_tokens - 1) // 16 * 16], cached
assert [len(token.top_logprobs) for token in whole.choices[0].logprobs.content] == [2] * 8
assert whole._request_id

rest = client.completions.create(model=model, prompt="1, 2, 3, 4,", max_tokens=2, temperature=0)
assert rest.choices[0].text == " 5", rest

try:
    client.chat.completions.create(**question | {"model": "another"})
    sys.exit("an unknown model was served")
except openai.NotFoundError as error:
    assert error.code == "model_not_found"
