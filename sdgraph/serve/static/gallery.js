// The strip of pictures, and the large view of one of them or of the one being made.

import { byId, element } from "./dom.js";

const NOT_SHOWN = ["Prompt", "Size-1", "Size-2", "RNG", "Version", "sdgraph format", "Prompt syntax", "Img2img steps"];
let pictures = []; // newest first
let chosen = null; // a picture's name; with null, the view shows the preview or the newest picture
let preview = null;

export const urlOf = (picture) => `page/pictures/${picture.name}`;
const isVideo = (picture) => picture?.name.endsWith(".mp4") ?? false;
export const shown = () => pictures.find((picture) => picture.name === chosen) ?? pictures[0];

export function setPictures(oldestFirst) {
  const known = new Set(pictures.map((picture) => picture.name));
  pictures = oldestFirst.toReversed();
  if (pictures.length && !known.has(pictures[0].name)) chosen = null;
  const buttons = new Map([...byId("gallery").children].map((button) => [button.name, button]));
  byId("gallery").replaceChildren(...pictures.map((picture) => buttons.get(picture.name) ?? thumbnail(picture)));
  show();
}

export function setPreview(base64) {
  preview = base64;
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

function thumbnail(picture) {
  const image = isVideo(picture)
    ? element("video", { src: urlOf(picture), ariaLabel: picture.parameters.Prompt, preload: "metadata" })
    : element("img", { src: urlOf(picture), alt: picture.parameters.Prompt, loading: "lazy" });
  return element("button", { type: "button", name: picture.name, onclick: () => choose(picture.name) }, image);
}

function show() {
  const isPreview = Boolean(preview) && chosen === null;
  const picture = isPreview ? undefined : shown();
  const source = isPreview ? `data:image/png;base64,${preview}` : picture && urlOf(picture);
  const [view, other] = (isVideo(picture) ? ["video", "picture"] : ["picture", "video"]).map((id) => byId(id));
  view.hidden = !source;
  other.hidden = true;
  other.pause?.();
  other.removeAttribute("src");
  byId("redraw").hidden = isVideo(picture);
  byId("empty").hidden = Boolean(source);
  byId("details").hidden = !picture;
  for (const button of byId("gallery").children) button.ariaCurrent = button.name === picture?.name;
  // Redrawing what hasn't changed would drop the text that a visitor is selecting.
  if (!source || view.getAttribute("src") === source) return;
  Object.assign(view, { src: source, alt: picture?.parameters.Prompt ?? "A rough preview" });
  view.classList.toggle("preview", isPreview);
  if (!picture) return;
  const facts = Object.entries(picture.parameters).filter(([name, text]) => text && !NOT_SHOWN.includes(name));
  byId("caption").textContent = picture.parameters.Prompt;
  byId("facts").replaceChildren(...facts.map(([name, text]) => element("span", {}, `${name}: ${text}`)));
  Object.assign(byId("download"), { href: source, download: `seed-${picture.parameters.Seed}${picture.name.slice(-4)}` });
}
