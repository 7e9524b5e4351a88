// Sends jobs, retrying until the server answers, and polls their progress. Jobs keep running if the page is closed.

import { clearOfflineError, showError } from "./dom.js";
import * as gallery from "./gallery.js";
import { kindOf } from "./request.js";
import { checkRemakes, noteJob } from "./reuse.js";
import { Offline, call, withPageLabels } from "./server.js";
import { showNotices, showStatus } from "./status.js";
import { retrieve, retrieveSmall, store, storeSmall } from "./storage.js";

const [BUSY_INTERVAL, IDLE_INTERVAL] = [300, 3000]; // milliseconds
let unsent = []; // calls in order, each as [path, body]; sending one twice does no harm
let areUnsentStored = true;
let state = { jobs: [], version: "", activity: "" };
let reported = retrieveSmall("reported")?.jobs ?? []; // the names of the failed jobs whose error was shown
let isOffline = false;
let wake = () => {};

const isStart = ([path]) => !path.startsWith("page/cancel");
const nameIn = ([path]) => path.split("/")[2];

// Returns the jobs that haven't ended and aren't being cancelled, with those that the server doesn't have yet.
function openJobs() {
  const known = new Set(state.jobs.map((job) => job.name));
  const starting = unsent.filter((one) => isStart(one) && !known.has(nameIn(one)));
  const cancelled = unsent.filter((one) => !isStart(one)).map(nameIn);
  return [
    ...state.jobs.filter((job) => !job.outcome),
    ...starting.map((one) => ({ name: nameIn(one), prompt: one[1].prompt, isUnsent: true })),
  ].filter((job) => !cancelled.includes(job.name));
}

export function start(body) {
  const name = crypto.getRandomValues(new Uint32Array(3)).join("_");
  noteJob(name, body);
  gallery.choose(null);
  setUnsent([...unsent, [`page/${kindOf(body)}/${name}`, body]]);
  wake();
}

export function cancel(names = openJobs().map((job) => job.name)) {
  const others = unsent.filter((one) => !names.includes(nameIn(one)));
  setUnsent([...others, ...names.map((name) => [`page/cancel/${name}`, {}])]);
  wake();
}

function setUnsent(calls) {
  unsent = calls;
  store("unsent", unsent).then((key) => (areUnsentStored = key !== undefined));
  show();
}

function show() {
  showStatus({
    open: openJobs(),
    lastOutcome: state.jobs.findLast((job) => job.outcome)?.outcome,
    activity: state.activity,
    isCancelling: !unsent.every(isStart),
    isOffline,
    areUnsentStored,
  });
}

export const refresh = () => wake();

export async function restore() {
  unsent = (await retrieve("unsent")) ?? [];
}

export async function follow() {
  for (;;) {
    const woken = new Promise((resolve) => (wake = resolve));
    try {
      await sendAndPoll();
      isOffline = false;
      clearOfflineError();
    } catch (error) {
      isOffline = error instanceof Offline;
      if (!isOffline) showError(error);
    }
    show();
    const isBusy = isOffline || unsent.length || openJobs().length || state.activity;
    await Promise.race([woken, new Promise((resolve) => setTimeout(resolve, isBusy ? BUSY_INTERVAL : IDLE_INTERVAL))]);
  }
}

async function sendAndPoll() {
  const sent = [...unsent];
  for (const one of sent) {
    await call(...one).catch((error) => (error instanceof Offline ? Promise.reject(error) : showError(error)));
  }
  state = await call(`page/state?seen=${state.version}`);
  if (sent.length) setUnsent(unsent.filter((one) => !sent.includes(one)));
  reportFailures();
  if (state.pictures) {
    gallery.setPictures(state.pictures);
    checkRemakes(state.pictures);
  }
  gallery.setWork(openJobs());
  showNotices(state);
}

// Each failure is shown once, also if it happened while the page was closed.
function reportFailures() {
  const failed = state.jobs.filter((job) => job.error);
  const messages = failed.filter((job) => !reported.includes(job.name)).map((job) => withPageLabels(job.error));
  if (messages.length === 0) return;
  showError({ message: [...new Set(messages)].join("\n") });
  reported = failed.map((job) => job.name);
  storeSmall("reported", { jobs: reported });
}
