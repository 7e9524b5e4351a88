// Sends jobs, retrying until the server answers, and polls their progress. Jobs keep running if the page is closed.

import { byId, element, showError } from "./dom.js";
import * as gallery from "./gallery.js";
import { Offline, call, withPageLabels } from "./server.js";
import { store, retrieve } from "./storage.js";

const ACTIVITIES = {
  loading: "Loading the model…",
  restarting: "A worker stopped, and is restarting…",
  capturing: "Capturing a graph for this size; that happens only once…",
};
const [BUSY_INTERVAL, IDLE_INTERVAL] = [300, 3000]; // milliseconds
let unsent = []; // calls in order, each as [path, body]; sending one twice does no harm
let state = { jobs: [], edition: "", activity: "", stages: [], fallbacks: [] };
let isOffline = false;
let wake = () => {};

const isStart = ([path]) => !path.startsWith("page/cancel");
const openJobs = () => state.jobs.filter((job) => !job.outcome);

export function start(body) {
  const name = crypto.getRandomValues(new Uint32Array(3)).join("_");
  gallery.choose(null);
  send([`page/${body.init_images ? "img2img" : "txt2img"}/${name}`, body]);
}

export function cancel() {
  const names = [...openJobs().map((job) => job.name), ...unsent.filter(isStart).map(([path]) => path.split("/")[2])];
  unsent = unsent.filter((one) => !isStart(one));
  send(...names.map((name) => [`page/cancel/${name}`, {}]));
}

function send(...calls) {
  unsent.push(...calls);
  store("unsent", unsent);
  showStatus();
  wake();
}

export async function follow() {
  unsent = [...((await retrieve("unsent")) ?? []), ...unsent];
  for (;;) {
    const woken = new Promise((resolve) => (wake = resolve));
    try {
      await sendAndPoll();
      isOffline = false;
    } catch (error) {
      isOffline = error instanceof Offline;
      if (!isOffline) showError(error);
    }
    showStatus();
    const isBusy = isOffline || unsent.length || openJobs().length || state.activity;
    await Promise.race([woken, new Promise((resolve) => setTimeout(resolve, isBusy ? BUSY_INTERVAL : IDLE_INTERVAL))]);
  }
}

async function sendAndPoll() {
  const sent = [...unsent];
  for (const one of sent) {
    await call(...one).catch((error) => (error instanceof Offline ? Promise.reject(error) : showError(error)));
  }
  const ended = new Set(state.jobs.filter((job) => job.outcome).map((job) => job.name));
  const isFirst = state.edition === "";
  const before = state;
  state = await call(`page/state?seen=${state.edition}`);
  if (sent.length) store("unsent", (unsent = unsent.filter((one) => !sent.includes(one))));
  const isUnreported = (job) => (isFirst ? job === state.jobs.at(-1) : !ended.has(job.name));
  const failed = state.jobs.findLast((job) => job.error && isUnreported(job));
  if (failed) showError({ message: withPageLabels(failed.error) });
  if (state.pictures) gallery.setPictures(state.pictures);
  gallery.setPreview(openJobs().find((job) => job.preview)?.preview);
  showNotices(before);
}

function describe(job) {
  const picture = job.count > 1 ? `Picture ${Math.min(job.made + 1, job.count)} of ${job.count}` : "Drawing";
  if (ACTIVITIES[job.activity]) return ACTIVITIES[job.activity];
  if (!job.is_running) return job.made ? `${picture}, waiting for its turn…` : "Waiting for its turn…";
  const [done, total] = job.step;
  const step = !total ? "reading the prompt" : done === total ? "finishing" : `step ${done + 1} of ${total}`;
  return `${picture}, ${step}${job.activity === "building" ? " (slower while a graph for this size is captured)" : ""}`;
}

function statusText(job, count) {
  if (isOffline) return `No connection. ${count ? "Your job is kept; trying again…" : "Trying again…"}`;
  if (!unsent.every(isStart)) return "Cancelling…";
  if (count) return (job ? describe(job) : "Starting…") + (count > 1 ? ` ${count - 1} more in your queue.` : "");
  const last = { done: "Done", cancelled: "Cancelled" }[state.jobs.at(-1)?.outcome] ?? "";
  const isCapturing = last === "Cancelled" && state.activity === "capturing";
  return isCapturing ? "Cancelled. The graph capture runs to its end first…" : (ACTIVITIES[state.activity] ?? last);
}

function showStatus() {
  const open = openJobs();
  const job = open.find((one) => one.is_running) ?? open[0];
  const count = open.length + unsent.filter(isStart).length;
  byId("status").textContent = statusText(job, count);
  byId("cancel").hidden = byId("progress").hidden = count === 0;
  byId("generate").textContent = count ? "Add to queue" : "Generate";
  if (job?.progress) byId("progress").value = job.progress;
  else byId("progress").removeAttribute("value");
  document.title = job ? `${Math.round(100 * job.progress)}% · sdgraph` : "sdgraph";
}

function showNotices(before) {
  const warnings = state.jobs.at(-1)?.warnings ?? [];
  byId("warnings").hidden = warnings.length === 0;
  byId("warnings").replaceChildren(...warnings.map((text) => element("li", {}, withPageLabels(text))));
  if (JSON.stringify([before.stages, before.fallbacks]) === JSON.stringify([state.stages, state.fallbacks])) return;
  const moves = state.fallbacks.map(([device, stage, from, to, error, fix]) => {
    return element("li", {}, `${stage} on ${device} moved from ${from} to ${to}: ${error} Fix: ${fix}`);
  });
  byId("fallbacks").hidden = moves.length === 0;
  byId("fallbacks").firstElementChild.textContent = `The server has fallen back to something slower (${moves.length})`;
  byId("fallbacks").lastElementChild.replaceChildren(...moves);
  const rows = state.stages.map((cells) => element("tr", {}, ...cells.map((cell) => element("td", {}, cell))));
  byId("stages").tBodies[0].replaceChildren(...rows);
}

export const refresh = () => wake();
