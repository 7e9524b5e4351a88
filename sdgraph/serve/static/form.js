// The settings form: fills its menus from the server, shows the fields that apply, and saves it across reloads.

import * as controlnets from "./controlnets.js";
import { byId, element, labelOf, setOptions, showNote, showingErrors } from "./dom.js";
import * as maskEditor from "./mask_editor.js";
import { call } from "./server.js";
import * as storage from "./storage.js";

const FIELDS = [...document.querySelectorAll("#form :is(input:not([type=file]), select, textarea)")].filter(
  (field) => !field.id.startsWith("add-"),
);

export let choices;
export let otherSettings = {}; // those of a reused picture that have no field, by their key in its text
let isRestored = false;

export const hasHires = () => ["hires-scale", "hires-width", "hires-height"].some((id) => isFilled(byId(id)));
const isFilled = (field) => field.value !== "" || field.validity.badInput;

// Call this after each change. It updates what depends on the fields, and stores them.
export function save() {
  byId("hires").hidden = maskEditor.hasPicture(); // Width and Height enlarge a picture to start from
  byId("hires-on").hidden = !hasHires();
  if (!isRestored) return;
  const open = [...document.querySelectorAll("#form details[open]")].map((section) => section.id);
  const values = Object.fromEntries(FIELDS.map((field) => [field.id, field.value]));
  storage.storeSmall("settings", { values, open, otherSettings });
}

// A menu that doesn't offer the text keeps its value.
export function set(id, text) {
  const field = byId(id);
  if (!field.options || [...field.options].some((option) => option.value === text)) field.value = text;
}

export function setOtherSettings(settings) {
  otherSettings = settings;
  const items = Object.entries(settings).map(([key, text]) => element("li", {}, `${key}: ${text}`));
  byId("other").hidden = items.length === 0;
  byId("other").querySelector("ul").replaceChildren(...items);
}

export async function chooseModel(name) {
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
  for (const id of ["width", "height", "hires-width", "hires-height"]) {
    Object.assign(byId(id), { min: 2 * choices.factor, max: limits.side, step: choices.factor });
  }
  for (const [id, text] of Object.entries(modelDefaults())) byId(id).placeholder = text || "The model's";
  byId("refiner-start").placeholder = defaults.refiner_start;
  byId("steps").max = byId("hires-steps").max = limits.steps;
  byId("length").hidden = !defaults.frames;
  byId("frames").max = limits.frames;
  byId("pictures").max = limits.images;
  byId("more-models").hidden = choices.has_model_folder;
  byId("model-note").hidden = !defaults.note;
  byId("model-note").textContent = defaults.note;
  byId("vocabulary").hidden = defaults.vocabulary.length === 0;
  byId("vocabulary").textContent = `This model knows only: ${defaults.vocabulary.join(" ")}`;
}

// Returns the text for each field whose default depends on the model. Without a yaml, some are unknown and empty.
export function modelDefaults() {
  const { defaults, has_defaults, limits } = choices;
  const values = {
    width: has_defaults && (defaults.width ?? defaults.size),
    height: has_defaults && defaults.size,
    scale: has_defaults && defaults.scale,
    frames: defaults.frames,
    fps: defaults.fps,
    sampler: defaults.sampler,
    steps: Math.min(20, defaults.steps, limits.steps),
  };
  return Object.fromEntries(Object.entries(values).map(([id, value]) => [id, String(value || "")]));
}

export async function restore() {
  const kept = storage.retrieveSmall("settings");
  await chooseModel("");
  const { model, ...values } = kept?.values ?? {};
  if (model !== choices.model && choices.models.includes(model)) await chooseModel(model).catch(() => {});
  set("prompt", choices.defaults.prompt);
  for (const [id, text] of Object.entries({ ...modelDefaults(), ...values })) if (byId(id)) set(id, text);
  for (const id of kept?.open ?? []) byId(id)?.setAttribute("open", "");
  setOtherSettings(kept?.otherSettings ?? {});
  await Promise.all([maskEditor.restore(), controlnets.restore(choices)]);
  isRestored = true;
  save();
  const isReplaced = model && model !== choices.model;
  showNote(storage.problem ?? (isReplaced ? `Your last model, ${model}, isn't there. This is ${choices.model}.` : ""));
}

// Fields that were at the old model's default follow the new model. The visitor's own values stay.
async function switchModel() {
  const before = modelDefaults();
  await chooseModel(byId("model").value).finally(() => set("model", choices.model));
  const [changed, kept] = [[], []];
  for (const [id, text] of Object.entries(modelDefaults())) {
    const field = byId(id);
    if (text === before[id] || text === field.value) continue;
    if ([before[id], ""].includes(field.value)) {
      set(id, text);
      changed.push(`${labelOf(field)} to ${text || "the model's own"}`);
    } else {
      kept.push(`${labelOf(field)} ${field.value}${text && ` (its default is ${text})`}`);
    }
  }
  const parts = [];
  if (changed.length) parts.push(`changed ${changed.join(", ")}`);
  if (kept.length) parts.push(`kept your ${kept.join(", ")}`);
  if (parts.length) showNote(`For ${choices.model}, the page ${parts.join("; and ")}.`);
  save();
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

// Takes the size of a picture to start from, or else its proportions. An upload's size must also suit the model.
export function fitSizeTo([width, height], isUpload) {
  const { factor, limits, defaults } = choices;
  const isAllowed = [width, height].every((side) => side % factor === 0 && 2 * factor <= side && side <= limits.side);
  const area = (width * height) / defaults.size ** 2;
  if (!isAllowed || (isUpload && (area < 1 || area > 4))) return setShape(width / height);
  set("width", width);
  set("height", height);
  save();
}

for (const type of ["input", "toggle", "picturechange"]) byId("form").addEventListener(type, save, true);
byId("model").onchange = showingErrors(switchModel);
byId("shapes").onclick = ({ target }) => target.dataset.ratio && setShape(Number(target.dataset.ratio));
byId("remove-other").onclick = showingErrors(() => {
  setOtherSettings({});
  save();
});
for (const [id, words] of [["add-lora", (name) => `<lora:${name}:1>`], ["add-embedding", (name) => name]]) {
  byId(id).onchange = () => {
    set("prompt", `${byId("prompt").value.trimEnd()} ${words(byId(id).value)}`.trimStart());
    set(id, "");
    save();
  };
}
