// Connects the buttons, the keys and dropped files to the page's parts.

import { byId, onFile, showError, showingErrors } from "./dom.js";
import "./double_clicks.js";
import * as form from "./form.js";
import * as gallery from "./gallery.js";
import * as jobs from "./jobs.js";
import * as maskEditor from "./mask_editor.js";
import * as request from "./request.js";
import * as reuse from "./reuse.js";
import { Offline, addressOf, call } from "./server.js";
import { readPicture } from "./uploads.js";

async function startFrom(file, isUpload = true) {
  const keepsSize = reuse.lacksStartPicture();
  if (!keepsSize) reuse.forget();
  await maskEditor.setPicture(await readPicture(file, form.choices.limits));
  if (!keepsSize) form.fitSizeTo(maskEditor.size(), isUpload);
  byId("start").open = true;
  byId("mask-editor").scrollIntoView({ block: "center" });
}

byId("form").onsubmit = showingErrors((event) => {
  event.preventDefault();
  jobs.start(request.fromForm());
  document.querySelector("main").scrollIntoView({ behavior: "smooth" }); // on a phone, it is below the form
});
byId("cancel").onclick = byId("queue").querySelector("ol").onclick = ({ target }) => {
  if (target.matches("button")) jobs.cancel([target.value]);
};
byId("cancel-all").onclick = () => jobs.cancel();
byId("reuse").onclick = showingErrors(() => reuse.fromGallery(gallery.shown()));
byId("redraw").onclick = showingErrors(async () => {
  const reply = await fetch(addressOf(gallery.pathOf(gallery.shown()))).catch(() => null);
  if (!reply?.ok) throw new Offline("The server didn't send that picture. Try again.");
  await startFrom(await reply.blob(), false);
});
byId("delete").onclick = showingErrors(async () => {
  const picture = gallery.shown();
  await call(gallery.pathOf(picture), undefined, "DELETE");
  gallery.remove(picture.name);
  jobs.refresh();
});
byId("undo").onclick = showingErrors(async () => {
  const { name } = await call("page/undelete", {});
  gallery.choose(name);
  jobs.refresh();
});
onFile(byId("start-file"), startFrom);
onFile(byId("read-file"), reuse.fromFile);

document.onkeydown = (event) => {
  const offset = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault(); // else the key would also press the button that has the focus
    if (!event.repeat && !byId("key-dialog").open) byId("generate").click();
  } else if (offset && !event.altKey && !event.target.matches("input, textarea, select")) gallery.move(offset);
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
  return (event.target.closest?.("#start") ? startFrom : reuse.fromFile)(event.dataTransfer.files[0]);
});

for (;;) {
  try {
    if (!navigator.cookieEnabled) throw new Error("This page finds your pictures by a cookie. Allow it, and reload.");
    await Promise.all([form.restore(), jobs.restore()]);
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
