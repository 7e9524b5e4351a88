// Calls the server, and rewords its error messages with the page's labels.

export class Offline extends Error {}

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

export async function call(path, body, method = body === undefined ? "GET" : "POST") {
  let reply, answer;
  try {
    reply = await fetch(path, {
      method,
      headers: { "Content-Type": "application/json" },
      body: JSON.stringify(body),
      signal: AbortSignal.timeout(method === "GET" ? 10_000 : 120_000),
    });
    if (reply.status !== 413) answer = await reply.json();
  } catch {
    throw new Offline("There is no connection to the server.");
  }
  if (reply.status === 413) throw new RequestError("The pictures are too large for this server. Choose smaller ones.");
  if (reply.ok) return answer;
  const field = answer.error?.param;
  throw new RequestError(withPageLabels(String(answer.detail)), NAMES[field]?.[1] ?? field);
}
