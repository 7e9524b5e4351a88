// The ControlNet units: a model, its hint and its numbers, for each.

import { byId, onFile, setOptions, showingErrors } from "./dom.js";
import { RequestError } from "./server.js";
import { store, retrieve } from "./storage.js";
import { readPicture } from "./uploads.js";

const MAX_UNITS = 4;
let units = [];
let choices;

export async function restore(given) {
  choices = given;
  units = ((await retrieve("units")) ?? []).filter((unit) => choices.controlnets.includes(unit.model));
  byId("control").hidden = choices.controlnets.length === 0;
  show();
}

// A unit without a hint takes that of the present unit with the same model.
export function setUnits(given) {
  const hintFor = (unit) => unit.image ?? units.find((old) => old.model === unit.model)?.image;
  const offered = given.filter((unit) => choices.controlnets.includes(unit.model)).slice(0, MAX_UNITS);
  change(() => (units = offered.map((unit) => ({ ...unit, image: hintFor(unit) }))));
}

export function fields() {
  const withoutHint = units.findIndex((unit) => !unit.image);
  if (withoutHint >= 0) {
    const input = byId("units").querySelectorAll("[type=file]")[withoutHint];
    throw new RequestError("Choose a hint for the ControlNet, or remove it.", input);
  }
  return units.length ? { alwayson_scripts: { controlnet: { args: units } } } : {};
}

function change(action) {
  action();
  store("units", units);
  show();
  byId("units").dispatchEvent(new Event("picturechange", { bubbles: true }));
}

function show() {
  byId("units").replaceChildren(...units.map(fieldset));
  byId("control-on").hidden = units.length === 0;
  byId("add-unit").hidden = units.length === MAX_UNITS;
}

// A reused picture's unit may have options without a field, such as thresholds. Choosing a preprocessor drops them.
function fieldset(unit) {
  const made = byId("unit").content.firstElementChild.cloneNode(true);
  setOptions(made.querySelector("[name=model]"), choices.controlnets);
  setOptions(made.querySelector("[name=module]"), choices.preprocessors, "Default");
  const others = Object.keys(unit).filter((name) => name !== "image" && !made.querySelector(`[name=${name}]`));
  made.querySelector(".hint").textContent = others.map((name) => `${name}: ${unit[name]}`).join(", ");
  made.querySelector("[name=module]").onchange = ({ target }) =>
    change(() => {
      unit.module = target.value || null;
      for (const name of others) delete unit[name];
    });
  for (const field of made.querySelectorAll("[name]")) {
    field.value = unit[field.name] ?? "";
    field.oninput = () => {
      unit[field.name] = field.value || null;
      store("units", units);
    };
  }
  if (unit.image) {
    Object.assign(made.querySelector("img"), { src: unit.image, hidden: false });
    made.querySelector("span").hidden = true;
  }
  onFile(made.querySelector("[type=file]"), async (file) => {
    const image = await readPicture(file, choices.limits);
    change(() => (unit.image = image));
  });
  made.querySelector("button").onclick = showingErrors(() => change(() => units.splice(units.indexOf(unit), 1)));
  return made;
}

byId("add-unit").onclick = () =>
  change(() => units.push({ model: choices.controlnets[0], weight: 1, guidance_start: 0, guidance_end: 1 }));
