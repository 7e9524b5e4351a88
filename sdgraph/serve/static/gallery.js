// The strip of pictures, and the large view of one of them or of the one being made.

import { byId, element } from "./dom.js";
import { addressOf } from "./server.js";

const NOT_SHOWN = ["RNG", "Version", "sdgraph format", "Prompt syntax", "Img2img steps"];
let pictures = []; // newest first
let chosen = null; // a picture's name; with null, the view follows the work: the preview, or the newest picture
let preview = null;
let isWorking = false;

export const pathOf = (picture) => `page/pictures/${picture.name}`;
const isVideo = (picture) => picture?.name.endsWith(".mp4") ?? false;
export const shown = () => pictures.find((picture) => picture.name === chosen) ?? pictures[0];

export function setPictures(oldestFirst) {
  pictures = oldestFirst.toReversed();
  const buttons = new Map([...byId("gallery").children].map((button) => [button.name, button]));
  byId("gallery").replaceChildren(...pictures.map((picture) => buttons.get(picture.name) ?? thumbnail(picture)));
  show();
}

export function setWork(openJobs) {
  isWorking = openJobs.length > 0;
  preview = openJobs.find((job) => job.preview)?.preview;
  show();
}

export function choose(name) {
  chosen = name;
  show();
}

export function move(offset) {
  const next = pictures[pictures.indexOf(shown()) + offset];
  if (next) choose(next.name);
  byId("gallery").querySelector("[aria-current=true]")?.scrollIntoView({ block: "nearest", inline: "nearest" });
}

// Takes a deleted picture out of the strip, and shows the one beside it.
export function remove(name) {
  const index = pictures.findIndex((picture) => picture.name === name);
  if (index < 0) return;
  chosen = (pictures[index + 1] ?? pictures[index - 1])?.name ?? null;
  setPictures(pictures.toSpliced(index, 1).toReversed());
}

function thumbnail(picture) {
  const src = addressOf(pathOf(picture));
  const image = isVideo(picture)
    ? element("video", { src, ariaLabel: picture.prompt, preload: "metadata" })
    : element("img", { loading: "lazy", src, alt: picture.prompt, width: picture.width, height: picture.height });
  return element("button", { type: "button", name: picture.name, onclick: () => choose(picture.name) }, image);
}

// The text's Size is the size that was sampled first. After a hires fix, the picture itself is larger.
function factsOf({ fields, width, height, negative_prompt }) {
  const size = `${width}x${height}`;
  const facts = { "Negative prompt": negative_prompt, ...fields, Size: size };
  if (fields.Size !== size) facts["First pass"] = fields.Size;
  return Object.entries(facts).filter(([name, text]) => text && !NOT_SHOWN.includes(name));
}

function show() {
  const isPreview = Boolean(preview) && chosen === null;
  const picture = isPreview ? undefined : shown();
  const source = isPreview ? `data:image/png;base64,${preview}` : picture && addressOf(pathOf(picture));
  const [view, other] = (isVideo(picture) ? ["video", "picture"] : ["picture", "video"]).map((id) => byId(id));
  view.hidden = !source;
  other.hidden = true;
  other.pause?.();
  other.removeAttribute("src");
  byId("redraw").hidden = isVideo(picture);
  byId("empty").hidden = Boolean(source);
  byId("details").hidden = !picture;
  byId("follow").hidden = chosen === null || !isWorking;
  for (const button of byId("gallery").children) button.ariaCurrent = button.name === picture?.name;
  // Redrawing what hasn't changed would drop the text that a visitor is selecting.
  if (!source || view.getAttribute("src") === source) return;
  Object.assign(view, { src: source, alt: picture?.prompt ?? "A rough preview" });
  view.classList.toggle("preview", isPreview);
  if (!picture) return;
  byId("caption").textContent = picture.prompt;
  byId("facts").replaceChildren(...factsOf(picture).map(([name, text]) => element("span", {}, `${name}: ${text}`)));
  Object.assign(byId("download"), { href: source, download: `seed-${picture.fields.Seed}${picture.name.slice(-4)}` });
}

// Reaching for a picture's buttons chooses it, so that a new picture can't take its place before the click.
for (const type of ["pointermove", "pointerdown", "focusin"]) {
  byId("actions").addEventListener(type, () => chosen === null && choose(shown()?.name ?? null));
}
byId("follow").onclick = () => choose(null);
