// Streams a tool loop through one of the AI SDK's providers. Arguments: the URL and the provider.
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [url, provider] = process.argv.slice(2);
const settings = { name: "baton", baseURL: `${url}/v1`, apiKey: "none" };
const providers = {
  anthropic: createAnthropic,
  responses: createOpenAI,
  compatible: createOpenAICompatible,
};
const readFile = tool({
  inputSchema: z.object({ path: z.string() }),
  execute: ({ path }) => `a note in ${path}`,
});
const result = streamText({
  model: providers[provider](settings)("tiny"),
  prompt: "read the note",
  tools: { read_file: readFile },
  stopWhen: stepCountIs(3),
  maxOutputTokens: 500,
  providerOptions: { openai: { store: false } },
});
console.log(await result.text);
