// Fills the form with a picture's settings, and says what would keep Generate from making that picture again.

import { byId, showNote, showingErrors } from "./dom.js";
import * as form from "./form.js";
import * as maskEditor from "./mask_editor.js";
import * as request from "./request.js";
import { RequestError, call } from "./server.js";
import { readPicture } from "./uploads.js";

const FILLED = "The settings are filled in";
const KNOWN_AFTERWARDS = ["Model hash", "File hashes", "Precision"]; // the server knows these once it has drawn
let reused = null; // the server's description of the picture, until Generate is pressed
let comparedBody = null; // as JSON
const remakes = new Map(); // by a job's name, the fields of the picture that it should make again

export const fromGallery = async (picture) => reuse(await call(`page/settings/${picture.name}`));

export async function fromFile(file) {
  await reuse(await call("page/settings", { image: await readPicture(file, form.choices.limits) }));
}

// While this is true, an uploaded picture to start from must not change the reused size.
export const lacksStartPicture = () => reused?.request.init_images?.[0] === null;

export const forget = () => (reused = null);

async function reuse(settings) {
  const hadPicture = maskEditor.hasPicture();
  forget();
  await request.toForm(settings.request);
  reused = settings;
  byId("sampling").open = true; // the seed is fixed now, and that should be seen
  if (settings.request.init_images?.length) byId("start").open = true;
  byId("prompt").scrollIntoView({ block: "center", behavior: "smooth" });
  const isRemoved = hadPicture && !maskEditor.hasPicture();
  await compare(isRemoved ? " It had no picture to start from, so yours was removed." : "");
}

async function compare(remark = "") {
  let differences;
  try {
    const body = request.fromForm();
    comparedBody = JSON.stringify(body);
    differences = await call(`page/differences/${request.kindOf(body)}`, { text: reused.text, request: body });
  } catch (error) {
    if (!(error instanceof RequestError)) throw error;
    throw new RequestError(`${FILLED}, but that picture can't be made yet. ${error.message}${remark}`, error.field);
  }
  if (differences.length) showNote(`${FILLED}, but the picture will differ: ${differences.join("; ")}.${remark}`);
  else showNote(`${FILLED}. Generate makes that picture again.${remark}`);
}

export function noteJob(name, body) {
  if (reused && JSON.stringify(body) === comparedBody) remakes.set(name, reused.fields);
  forget();
}

export function checkRemakes(pictures) {
  for (const { job, fields } of pictures.filter((picture) => remakes.has(picture.job))) {
    const wanted = remakes.get(job);
    remakes.delete(job);
    const keys = KNOWN_AFTERWARDS.filter((key) => wanted[key] && wanted[key] !== fields[key]);
    const changes = keys.map((key) => `it had ${key}: ${wanted[key]}, not ${fields[key] ?? "none"}`);
    if (changes.length) showNote(`The new picture may differ from the one that you reused: ${changes.join("; ")}.`);
  }
}

// What the note says holds only for the form as it was compared. A new input picture may be the missing one.
byId("form").addEventListener("picturechange", () => reused && showingErrors(() => compare())());
byId("form").addEventListener("input", ({ target }) => reused && target.type !== "file" && showNote(""));
