// The settings form: fills its menus from the server, saves it across reloads, and builds the request from it.

import * as controlnets from "./controlnets.js";
import { byId, setOptions, showingErrors } from "./dom.js";
import * as maskEditor from "./mask_editor.js";
import { RequestError, call } from "./server.js";

const LARGEST_SEED = 2n ** 63n - 2n ** 32n;
const FIELDS = [...document.querySelectorAll("form :is(input:not([type=file]), select, textarea)")].filter(
  (field) => !field.id.startsWith("add-"),
);
// For each key of a picture's parameters text: the id of its form field, and the value to use if the key is absent.
const PARAMETER_FIELDS = {
  Prompt: ["prompt", ""],
  "Negative prompt": ["negative", ""],
  Steps: ["steps"],
  Frames: ["frames"],
  FPS: ["fps"],
  Sampler: ["sampler"],
  "Schedule type": ["schedule", ""],
  "CFG scale": ["scale"],
  Seed: ["seed", ""],
  "Size-1": ["width"],
  "Size-2": ["height"],
  "Clip skip": ["clip-skip", ""],
  VAE: ["vae", ""],
  Refiner: ["refiner", ""],
  "Refiner switch at": ["refiner-start"],
  "Hires upscale": ["hires-scale", ""],
  "Hires upscaler": ["upscaler"],
  "Hires steps": ["hires-steps", ""],
};

export let choices;
const value = (id) => byId(id).value || null;

// localStorage writes at once, so even the last keystroke before a reload is kept.
function save() {
  const open = [...document.querySelectorAll("form details[open]")].map((section) => section.id);
  const values = Object.fromEntries(FIELDS.map((field) => [field.id, field.value]));
  localStorage.setItem("settings", JSON.stringify({ values, open }));
  byId("hires-on").hidden = !value("hires-scale");
}

function set(id, text) {
  const field = byId(id);
  const isOffered = !field.options || [...field.options].some((option) => option.value === text);
  if (isOffered) field.value = text;
  return isOffered;
}

async function chooseModel(name) {
  choices = await call(`page/choices?model=${encodeURIComponent(name)}`);
  const { defaults, limits } = choices;
  document.body.classList.toggle("diffusers", !choices.is_native);
  setOptions(byId("model"), choices.models);
  set("model", choices.model);
  setOptions(byId("sampler"), choices.samplers);
  setOptions(byId("schedule"), choices.schedules, "Automatic");
  setOptions(byId("upscaler"), choices.upscalers);
  setOptions(byId("vae"), choices.vaes, "Default");
  setOptions(byId("refiner"), choices.refiners.filter((other) => other !== choices.model), "Default");
  setOptions(byId("add-lora"), choices.loras, "Add a LoRA…");
  setOptions(byId("add-embedding"), choices.embeddings, "Add an embedding…");
  for (const id of ["add-lora", "add-embedding"]) byId(id).hidden = byId(id).length === 1;
  byId("vae").parentElement.hidden = byId("vae").length === 1;
  byId("refiner").closest(".row").hidden = byId("refiner").length === 1;
  for (const id of ["width", "height"]) {
    Object.assign(byId(id), { min: 2 * choices.factor, max: limits.side, step: choices.factor });
  }
  byId("steps").max = byId("hires-steps").max = limits.steps;
  byId("length").hidden = !defaults.frames;
  byId("frames").max = limits.frames;
  byId("pictures").max = limits.images;
  byId("vocabulary").hidden = defaults.vocabulary.length === 0;
  byId("vocabulary").textContent = `This model knows only: ${defaults.vocabulary.join(" ")}`;
}

// The size of a model without a yaml is known only once it is loaded. Empty fields take the server's best guess.
function useDefaults() {
  const { defaults, has_defaults } = choices;
  set("width", has_defaults ? (defaults.width ?? defaults.size) : "");
  set("height", has_defaults ? defaults.size : "");
  set("scale", (has_defaults && defaults.scale) || "");
  for (const id of ["frames", "fps"]) set(id, defaults[id] ?? "");
  set("sampler", defaults.sampler);
  set("steps", Math.min(20, defaults.steps, choices.limits.steps));
}

export async function restore() {
  const kept = JSON.parse(localStorage.getItem("settings")) ?? { values: {}, open: [] };
  await chooseModel("");
  const { model, ...values } = kept.values;
  if (model !== choices.model && choices.models.includes(model)) await chooseModel(model).catch(() => {});
  useDefaults();
  set("prompt", choices.defaults.prompt);
  for (const [id, text] of Object.entries(values)) if (byId(id)) set(id, text);
  for (const id of kept.open) byId(id)?.setAttribute("open", "");
  await Promise.all([maskEditor.restore(), controlnets.restore(choices)]);
  save();
  for (const type of ["input", "toggle"]) byId("form").addEventListener(type, save, true);
}

// Fills the form from a picture's parameters. Returns the settings that the form can't take.
export async function reuse(parameters) {
  const missing = [];
  if (parameters.Model && parameters.Model !== choices.model) {
    if (choices.models.includes(parameters.Model)) await chooseModel(parameters.Model);
    else missing.push(`the model ${parameters.Model}`);
  }
  for (const [name, [id, otherwise]] of Object.entries(PARAMETER_FIELDS)) {
    const text = parameters[name] === "Automatic" ? "" : (parameters[name] ?? otherwise);
    if (text !== undefined && !set(id, text) && choices.is_native) missing.push(`${name} ${text}`);
  }
  const strength = parameters["Denoising strength"];
  if (strength) set(parameters["Hires upscale"] ? "hires-strength" : "strength", strength);
  if (strength && !parameters["Hires upscale"] && !maskEditor.hasPicture()) missing.push("a picture to start from");
  if (parameters["ControlNet 0"] && byId("control-on").hidden) missing.push("a ControlNet");
  byId("sampling").open = true; // the seed is fixed now, and that should be seen
  save();
  return missing;
}

// Sets a width and a height of this ratio, with about as many pixels as the model's default size.
export function setShape(ratio) {
  const unit = Math.max(choices.factor, choices.defaults.size >= 512 ? 64 : 16);
  const units = (zoom) => Math.max(Math.round((choices.defaults.size * zoom) / unit), 2);
  const side = (zoom) => Math.min(units(zoom) * unit, choices.limits.side);
  set("width", side(Math.sqrt(ratio)));
  set("height", side(1 / Math.sqrt(ratio)));
  save();
}

function check() {
  for (const field of document.querySelectorAll("form input[type=number]")) {
    if (field.validity.valid) continue;
    const name = field.parentElement.firstChild.textContent.trim();
    const kind = field.step === "any" ? "a number" : field.step ? `a multiple of ${field.step}` : "a whole number";
    throw new RequestError(`${name} must be ${kind} from ${field.min} to ${field.max}.`, field);
  }
  const seed = byId("seed").value.trim();
  if (!["", "-1"].includes(seed) && !(/^\d+$/.test(seed) && BigInt(seed) <= LARGEST_SEED)) {
    throw new RequestError(`Seed must be a whole number from 0 to ${LARGEST_SEED}, or empty for a random one.`, "seed");
  }
  if (maskEditor.hasPicture() && value("hires-scale") && choices.is_native) {
    throw new RequestError("With a picture to start from, raise Width and Height instead of this.", "hires-scale");
  }
}

// Numbers go as text, so that a large seed isn't rounded.
export function request() {
  check();
  const body = {
    prompt: byId("prompt").value,
    negative_prompt: byId("negative").value,
    width: value("width"),
    height: value("height"),
    n_iter: value("pictures"),
    steps: value("steps"),
    cfg_scale: value("scale"),
    seed: byId("seed").value.trim() || null,
    override_settings: { sd_model_checkpoint: value("model") },
  };
  if (choices.defaults.frames) Object.assign(body, { frames: value("frames"), fps: value("fps") });
  if (maskEditor.hasPicture()) Object.assign(body, { denoising_strength: value("strength") }, maskEditor.fields());
  if (!choices.is_native) return body;
  body.override_settings.sd_vae = value("vae");
  body.override_settings.CLIP_stop_at_last_layers = Number(value("clip-skip")) || null;
  return {
    denoising_strength: value("hires-strength"),
    ...body,
    sampler_name: value("sampler"),
    scheduler: value("schedule"),
    refiner_checkpoint: value("refiner"),
    refiner_switch_at: value("refiner-start"),
    enable_hr: Boolean(value("hires-scale")),
    hr_scale: value("hires-scale"),
    hr_upscaler: value("upscaler"),
    hr_second_pass_steps: value("hires-steps"),
    ...controlnets.fields(),
  };
}

byId("model").onchange = showingErrors(async () => {
  await chooseModel(value("model"));
  useDefaults();
  save();
});
byId("shapes").onclick = ({ target }) => target.dataset.ratio && setShape(Number(target.dataset.ratio));
for (const [id, words] of [["add-lora", (name) => `<lora:${name}:1>`], ["add-embedding", (name) => name]]) {
  byId(id).onchange = () => {
    set("prompt", `${byId("prompt").value.trimEnd()} ${words(value(id))}`.trimStart());
    set(id, "");
    save();
  };
}
