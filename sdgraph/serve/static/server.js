// Calls the server, and rewords its error messages with the page's labels.

import { askForKey } from "./key.js";

// The server can't be reached, or is stopping. The same call may work later.
export class Offline extends Error {
  isOffline = true;
}

export class RequestError extends Error {
  constructor(message, field = null) {
    super(message);
    this.field = field;
  }
}

// For each API field or flag that error messages name: the page's label for it, and the id of its form field.
const NAMES = {
  init_images: ["The picture to start from", "start-file"],
  denoising_strength: ["Strength", "strength"],
  hr_scale: ["Enlarge by", "hires-scale"],
  hr_resize_x: ["Hires width", "hires-width"],
  hr_resize_y: ["Hires height", "hires-height"],
  hr_second_pass_steps: ["Hires steps", "hires-steps"],
  cfg_scale: ["Guidance", "scale"],
  sd_model_checkpoint: ["Model", "model"],
  sd_vae: ["VAE", "vae"],
  refiner_checkpoint: ["Refiner", "refiner"],
  CLIP_stop_at_last_layers: ["Clip skip", "clip-skip"],
  "--clip_skip": ["Clip skip", "clip-skip"],
  "--negative_prompt": ["negative prompt", "negative"],
  "--scale": ["guidance", "scale"],
  "--control_start": ["From", null],
  "--control_end": ["Until", null],
};
// Advice about the server's flags, which a visitor can't change.
const FLAG_ADVICE = / \(--max_\w+\)|[;.] [^;.]*--\w.*$/gm;

export function withPageLabels(message) {
  for (const [name, [label]] of Object.entries(NAMES)) message = message.replaceAll(name, label);
  message = message.replace(FLAG_ADVICE, "");
  return message.charAt(0).toUpperCase() + message.slice(1);
}

// A relative address would inherit a user name and a password from the page's, and `fetch` refuses those.
export const addressOf = (path) => new URL(path, location.origin + location.pathname).href;

async function send(path, method, body, headers = {}) {
  try {
    const reply = await fetch(addressOf(path), {
      method,
      headers: { "Content-Type": "application/json", ...headers },
      body: JSON.stringify(body),
      signal: AbortSignal.timeout(method === "GET" ? 10_000 : 120_000),
    });
    return { status: reply.status, answer: reply.status === 413 ? null : await reply.json() };
  } catch {
    throw new Offline("There is no connection to the server.");
  }
}

// Basic authentication, unlike a bearer token, can carry a key with any letters.
async function signIn(key) {
  const credentials = btoa(String.fromCharCode(...new TextEncoder().encode(`:${key}`)));
  return (await send("page/key", "POST", {}, { Authorization: `Basic ${credentials}` })).status === 200;
}

export async function call(path, body, method = body === undefined ? "GET" : "POST") {
  const { status, answer } = await send(path, method, body);
  if (status === 200) return answer;
  if (status === 401) {
    await askForKey(signIn);
    return call(path, body, method);
  }
  if (status === 413) throw new RequestError("The pictures are too large for this server. Choose smaller ones.");
  const message = withPageLabels(String(answer.detail));
  const field = answer.error?.param ?? Object.keys(NAMES).find((name) => String(answer.detail).startsWith(name));
  throw status === 503 ? new Offline(message) : new RequestError(message, NAMES[field]?.[1] ?? field);
}
