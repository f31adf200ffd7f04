// Asks for an answer to a chat's last turn. The request is made from the turns as they are shown.

import { call, events, session } from "./api.js";
import { kept, running, save } from "./chats.js";
import { modelNamed } from "./models.js";
import { draw, drawSoon } from "./screen.js";

const ROUTE = "v1/chat/completions";
const TOO_LONG = "This does not fit the model's context. Shorten it, or lower Max tokens.";
const STREAMED = {
  stream: true,
  stream_options: { include_usage: true, continuous_usage_stats: true },
};

/** Side by side, each model hears its own answers. */
const answerIn = (turn, column) => turn.answers[column] ?? turn.answers[0];

/** Only the last turn can change, so an answer's request can always be made again. */
function requestOf(chat, place, column) {
  const { model, settings, leftOut } = chat.turns[place].answers[column];
  const exchange = (turn) => [
    { role: "user", content: turn.question },
    { role: "assistant", content: answerIn(turn, column).text },
  ];
  const system = settings.system.trim() ? [{ role: "system", content: settings.system }] : [];
  const stop = settings.stop.split("\n").filter(Boolean);
  const number = (text) => (text === "" ? undefined : Number(text));
  return {
    model: model || undefined,
    messages: [
      ...system,
      ...chat.turns
        .slice(leftOut, place + 1)
        .flatMap(exchange)
        .slice(0, -1),
    ],
    temperature: number(settings.temperature),
    max_tokens: number(settings.maxTokens),
    stop: stop.length ? stop : undefined,
  };
}

/** The key is left to the shell. */
export function curlCommand(chat, place, column) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  return [
    `curl ${quoted(new URL(ROUTE, location).href)}`,
    "-H 'Content-Type: application/json'",
    ...(session.secret ? ['-H "Authorization: Bearer $OPENAI_API_KEY"'] : []),
    `-d ${quoted(JSON.stringify(requestOf(chat, place, column)))}`,
  ].join(" \\\n  ");
}

/** Half of the turns that are left, so that it is long before the next must go. */
const shortened = (leftOut, place) => leftOut + Math.ceil((place - leftOut) / 2);

/** `models` has the name to ask for each column, or nothing where its answer stays. */
export async function ask(chat, models) {
  const place = chat.turns.length - 1;
  const stopper = new AbortController();
  running.set(chat, stopper);
  const asked = models.map((model, column) => {
    if (model === undefined) return null;
    const isTelling = (each) => each?.model === model && each.usage;
    const last = chat.turns.map((turn) => answerIn(turn, column)).findLast(isTelling);
    const before = last?.leftOut ?? 0;
    const leftOut = last?.ending === "context" ? shortened(before, place) : before;
    chat.turns[place].answers[column] = {
      model,
      settings: { ...kept.settings },
      leftOut,
      text: "",
    };
    return stream(chat, place, column, stopper.signal);
  });
  save(chat);
  await Promise.all(asked);
  running.delete(chat);
  save(chat);
  draw();
}

async function stream(chat, place, column, signal) {
  const answer = chat.turns[place].answers[column];
  const began = performance.now();
  let first, finishReason;
  try {
    const body = { ...requestOf(chat, place, column), ...STREAMED };
    for await (const { choices, usage } of events(
      await call(ROUTE, { method: "POST", body, signal }),
    )) {
      const { content, reasoning } = choices[0]?.delta ?? {};
      answer.text += content ?? "";
      if (reasoning) answer.reasoning = (answer.reasoning ?? "") + reasoning;
      finishReason ??= choices[0]?.finish_reason;
      if (usage?.completion_tokens) {
        const [now, tokens] = [performance.now(), usage.completion_tokens];
        first ??= { at: now, tokens };
        const rate = (1000 * (tokens - first.tokens)) / (now - first.at);
        answer.usage = { tokens, total: usage.total_tokens, rate, wait: (first.at - began) / 1000 };
      }
      drawSoon();
    }
    const isFull = answer.usage?.total >= modelNamed(answer.model)?.context_length;
    answer.ending = finishReason !== "length" ? "whole" : isFull ? "context" : "limit";
  } catch ({ message, detail, code }) {
    if (code === "context_length_exceeded" && answer.leftOut < place) {
      answer.leftOut = shortened(answer.leftOut, place);
      return stream(chat, place, column, signal);
    }
    answer.ending = signal.aborted ? "stopped" : "failed";
    if (code === "context_length_exceeded") {
      answer.problem = { message: TOO_LONG, detail: detail ?? message };
    } else if (!signal.aborted) answer.problem = { message, detail };
  }
  drawSoon();
}
