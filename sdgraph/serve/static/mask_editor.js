// The picture to start from, and the mask that is painted over it.

import { byId, showingErrors } from "./dom.js";
import { store, retrieve } from "./storage.js";
import { load } from "./uploads.js";

const LONGEST_MASK_SIDE = 1024;
const [picture, canvas] = [byId("start-picture"), byId("mask")];
const context = canvas.getContext("2d", { willReadFrequently: true });
let source = null;
let last = null; // where the brush is, while it is down

export const hasPicture = () => source !== null;
export const size = () => [picture.naturalWidth, picture.naturalHeight];
export const clearPaint = () => setPicture(source);

export async function setPicture(url, mask = null) {
  if (url) {
    await load(picture, url);
    const zoom = Math.min(1, LONGEST_MASK_SIDE / Math.max(picture.naturalWidth, picture.naturalHeight));
    canvas.width = Math.ceil(picture.naturalWidth * zoom);
    canvas.height = Math.ceil(picture.naturalHeight * zoom);
    if (mask) context.drawImage(await load(new Image(), mask), 0, 0);
  }
  source = url;
  byId("erase").ariaPressed = false; // there may be no paint left to erase
  byId("start-tools").hidden = byId("start-on").hidden = !url;
  byId("start-pick").hidden = Boolean(url);
  canvas.dispatchEvent(new Event("picturechange", { bubbles: true }));
  await Promise.all([store("start", url), store("mask", mask)]);
}

export async function restore() {
  await setPicture((await retrieve("start")) ?? null, await retrieve("mask"));
}

export function fields() {
  const { data } = context.getImageData(0, 0, canvas.width, canvas.height);
  const isPainted = data.some((level, index) => index % 4 === 3 && level > 128);
  const mask = { mask: canvas.toDataURL(), inpainting_fill: 1, inpaint_full_res: false };
  return { init_images: [source], resize_mode: 1, ...(isPainted ? mask : {}) };
}

function paint(event) {
  const box = canvas.getBoundingClientRect();
  const zoom = canvas.width / box.width;
  const here = [(event.clientX - box.left) * zoom, (event.clientY - box.top) * zoom];
  context.globalCompositeOperation = byId("erase").ariaPressed === "true" ? "destination-out" : "source-over";
  // White, so that a mask which is painted all over, and so has no transparency, still means everything.
  context.strokeStyle = "white";
  context.lineCap = "round";
  context.lineWidth = (canvas.width * byId("brush").value) / 100;
  context.beginPath();
  context.moveTo(...(last ?? [here[0] + 0.01, here[1]]));
  context.lineTo(...here);
  context.stroke();
  last = here;
}

canvas.onpointerdown = (event) => {
  canvas.setPointerCapture(event.pointerId);
  paint(event);
};
canvas.onpointermove = (event) => last && paint(event);
canvas.onlostpointercapture = () => {
  last = null;
  store("mask", canvas.toDataURL());
};
byId("erase").onclick = ({ target }) => (target.ariaPressed = target.ariaPressed !== "true");
byId("clear-mask").onclick = showingErrors(clearPaint);
byId("remove-start").onclick = showingErrors(() => setPicture(null));
