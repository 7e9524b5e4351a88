// Converts between the form and the body of a job's request. A field that isn't in use is neither checked nor sent.

import * as controlnets from "./controlnets.js";
import { byId, labelOf } from "./dom.js";
import * as form from "./form.js";
import * as maskEditor from "./mask_editor.js";
import { RequestError } from "./server.js";

const LARGEST_SEED = 2n ** 63n - 2n ** 32n;
// For each form field, its name in the body. Only one of the two strengths is in use at a time.
const BODY_NAMES = {
  prompt: "prompt",
  negative: "negative_prompt",
  width: "width",
  height: "height",
  pictures: "n_iter",
  frames: "frames",
  fps: "fps",
  steps: "steps",
  scale: "cfg_scale",
  seed: "seed",
  sampler: "sampler_name",
  schedule: "scheduler",
  refiner: "refiner_checkpoint",
  "refiner-start": "refiner_switch_at",
  strength: "denoising_strength",
  "hires-strength": "denoising_strength",
  "hires-scale": "hr_scale",
  "hires-width": "hr_resize_x",
  "hires-height": "hr_resize_y",
  upscaler: "hr_upscaler",
  "hires-steps": "hr_second_pass_steps",
};
// The same for the body's `override_settings`.
const OPTION_NAMES = { model: "sd_model_checkpoint", vae: "sd_vae", "clip-skip": "CLIP_stop_at_last_layers" };

function isUsed(field) {
  if (field.closest("[hidden], .diffusers .native")) return false;
  if (field.closest("#hires")) return form.hasHires();
  return field.id !== "refiner-start" || Boolean(byId("refiner").value) || form.choices.has_default_refiner;
}

// An empty number field stands for the number that its placeholder shows. The seed stays text, so it isn't rounded.
function valueOf(field) {
  if (field.type !== "number") return (field.id === "seed" ? field.value.trim() : field.value) || null;
  const number = parseFloat(field.value || field.placeholder);
  return Number.isNaN(number) ? null : number;
}

function valuesOf(names) {
  const used = Object.entries(names).filter(([id]) => isUsed(byId(id)));
  return Object.fromEntries(used.map(([id, name]) => [name, valueOf(byId(id))]));
}

function check() {
  for (const field of document.querySelectorAll("#form input[type=number]")) {
    if (field.validity.valid || !isUsed(field)) continue;
    const kind = field.step === "any" ? "a number" : field.step ? `a multiple of ${field.step}` : "a whole number";
    throw new RequestError(`${labelOf(field)} must be ${kind} from ${field.min} to ${field.max}.`, field);
  }
  const seed = byId("seed").value.trim();
  if (!["", "-1"].includes(seed) && !(/^\d+$/.test(seed) && BigInt(seed) <= LARGEST_SEED)) {
    throw new RequestError(`Seed must be a whole number from 0 to ${LARGEST_SEED}, or empty for a random one.`, "seed");
  }
  const { hr_scale, hr_resize_x, hr_resize_y } = valuesOf(BODY_NAMES);
  if (hr_scale && (hr_resize_x || hr_resize_y)) {
    throw new RequestError("Give either Enlarge by, or a hires width and height. Empty the other.", "hires-scale");
  }
}

export const kindOf = (body) => (body.init_images ? "img2img" : "txt2img");

export function fromForm() {
  check();
  return {
    ...valuesOf(BODY_NAMES),
    override_settings: valuesOf(OPTION_NAMES),
    enable_hr: isUsed(byId("hires-scale")),
    other_settings: form.otherSettings,
    ...(maskEditor.hasPicture() ? maskEditor.fields() : {}),
    ...(isUsed(byId("units")) ? controlnets.fields() : {}),
  };
}

// Fills the form for one picture. A body that was read from a picture's text has null for each input picture, and the
// form's present one then stays.
export async function toForm(body) {
  const model = body.override_settings?.sd_model_checkpoint;
  if (model !== form.choices.model && form.choices.models.includes(model)) await form.chooseModel(model);
  const [start] = body.init_images ?? [];
  if (start !== null) await maskEditor.setPicture(start ?? null, body.mask);
  else if (!body.has_mask) await maskEditor.clearPaint();
  controlnets.setUnits(body.alwayson_scripts?.controlnet?.args ?? []);
  const defaults = form.modelDefaults();
  for (const [names, values] of [[BODY_NAMES, body], [OPTION_NAMES, body.override_settings ?? {}]]) {
    for (const [id, name] of Object.entries(names)) {
      if (id === "model") continue;
      const isOff = byId(id).closest("#hires") ? !body.enable_hr : id === "strength" && start === undefined;
      form.set(id, defaults[id] ?? byId(id).defaultValue ?? ""); // this stays if a menu doesn't offer the value
      if (!isOff && name in values) form.set(id, String(values[name]));
    }
  }
  form.set("pictures", 1);
  form.setOtherSettings(body.other_settings ?? {});
  form.save();
}
