// Connects the buttons, the keys and dropped files to the page's parts.

import { byId, onFile, showError, showingErrors } from "./dom.js";
import * as maskEditor from "./mask_editor.js";
import * as form from "./form.js";
import * as gallery from "./gallery.js";
import * as jobs from "./jobs.js";
import { Offline, RequestError, call } from "./server.js";
import { readPicture } from "./uploads.js";

async function startFrom(file) {
  await maskEditor.setPicture(await readPicture(file, form.choices.limits));
  form.setShape(maskEditor.ratio());
  byId("start").open = true;
  byId("mask-editor").scrollIntoView({ block: "center" });
}

async function reuse(parameters) {
  const missing = await form.reuse(parameters);
  byId("prompt").scrollIntoView({ block: "center", behavior: "smooth" });
  if (missing.length) {
    throw new RequestError(`The settings are filled in, but the picture also had: ${missing.join(", ")}.`);
  }
}

async function readSettings(file) {
  const { parameters } = await call("sdapi/v1/png-info", { image: await readPicture(file, form.choices.limits) });
  if (!parameters.Steps) {
    throw new RequestError("That picture holds no settings. To redraw it, use Start from a picture.");
  }
  await reuse(parameters);
}

byId("form").onsubmit = showingErrors((event) => {
  event.preventDefault();
  jobs.start(form.request());
  document.querySelector("main").scrollIntoView({ behavior: "smooth" }); // on a phone, it is below the form
});
byId("cancel").onclick = jobs.cancel;
byId("reuse").onclick = showingErrors(() => reuse(gallery.shown().parameters));
byId("redraw").onclick = showingErrors(async () => {
  const reply = await fetch(gallery.urlOf(gallery.shown()));
  await startFrom(await reply.blob());
});
byId("delete").onclick = showingErrors(async () => {
  await call(gallery.urlOf(gallery.shown()), undefined, "DELETE");
  gallery.choose(null);
  jobs.refresh();
});
onFile(byId("start-file"), startFrom);
onFile(byId("read-file"), readSettings);

document.onkeydown = (event) => {
  const offset = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("generate").click();
  else if (offset && !event.altKey && !event.target.matches("input, textarea, select")) gallery.move(offset);
};

// A file field takes its own drops.
const isOurs = (event) => event.dataTransfer.types.includes("Files") && event.target.type !== "file";
document.ondragover = (event) => {
  document.body.classList.toggle("dropping", isOurs(event));
  if (isOurs(event)) event.preventDefault();
};
document.ondragleave = () => document.body.classList.remove("dropping");
document.ondrop = showingErrors((event) => {
  document.body.classList.remove("dropping");
  if (!isOurs(event)) return;
  event.preventDefault();
  return (event.target.closest?.("#start") ? startFrom : readSettings)(event.dataTransfer.files[0]);
});

for (;;) {
  try {
    await form.restore();
    break;
  } catch (error) {
    showError(error);
    if (!(error instanceof Offline)) throw error;
    await new Promise((resolve) => setTimeout(resolve, 1000));
  }
}
showError(null);
byId("generate").disabled = false;
jobs.follow();
