// Shows what the visitor's jobs are doing, and the server's warnings, limits and fallbacks.

import { byId, element, setChildren } from "./dom.js";
import { withPageLabels } from "./server.js";

const ACTIVITIES = {
  loading: "Loading the model…",
  restarting: "A worker stopped, and is restarting…",
  capturing: "Capturing a graph for this size; that happens only once…",
};

function describe(job) {
  if (job.isUnsent) return "Starting…";
  if (job.disk_error) return `A picture isn't saved yet, since ${job.disk_error}. Trying again…`;
  if (ACTIVITIES[job.activity]) return ACTIVITIES[job.activity];
  const picture = job.count > 1 ? `Picture ${Math.min(job.made + 1, job.count)} of ${job.count}` : "Drawing";
  if (!job.is_running) return job.made ? `${picture}, waiting for its turn…` : "Waiting for its turn…";
  const [done, total] = job.step;
  if (!total || done === total) return `${picture}, ${total ? "finishing" : "reading the prompt"}…`;
  const count = job.steps && total !== job.steps ? ` These settings turn ${job.steps} steps into ${total}.` : "";
  const speed = job.activity === "building" ? " It is slower while a graph for this size is captured." : "";
  return `${picture}, step ${done + 1} of ${total}.${count}${speed}`;
}

function offlineText({ open, areUnsentStored }) {
  if (open.length === 0) return "No connection. Trying again…";
  const isAtRisk = !areUnsentStored && open.some((job) => job.isUnsent);
  return `No connection. ${isAtRisk ? "Keep this page open to send your job" : "Your job is kept"}; trying again…`;
}

export function showStatus(work) {
  const { open } = work;
  const job = open.find((one) => one.is_running) ?? open[0];
  const ending = { done: "Done", cancelled: "Cancelled" }[work.lastOutcome] ?? "";
  let text = ACTIVITIES[work.activity] ?? ending;
  if (job) text = describe(job) + (open.length > 1 ? ` ${open.length - 1} more in your queue.` : "");
  if (work.isCancelling) text = "Cancelling…";
  if (work.isOffline) text = offlineText(work);
  byId("status").textContent = text;
  byId("status").classList.toggle("ending", text === ending);
  // Cancel keeps its place when it has nothing to do, so that it never appears under the pointer.
  Object.assign(byId("cancel"), { disabled: !job, value: job?.name ?? "" });
  byId("generate").textContent = job ? "Add to queue" : "Generate";
  byId("progress").hidden = !job;
  if (job?.progress || matchMedia("(prefers-reduced-motion)").matches) byId("progress").value = job?.progress ?? 0;
  else byId("progress").removeAttribute("value");
  document.title = job ? `${Math.round(100 * (job.progress ?? 0))}% · sdgraph` : "sdgraph";
  byId("queue").hidden = open.length < 2;
  setChildren(byId("queue").querySelector("ol"), open.map(({ name, prompt }) => [name, prompt]), queueItem);
}

function queueItem([name, prompt]) {
  const button = element("button", { type: "button", className: "link", value: name }, "Cancel");
  return element("li", {}, element("span", {}, prompt || "(no prompt)"), button);
}

export function showNotices(state) {
  const warnings = [state.why_full, ...(state.jobs.at(-1)?.warnings ?? []).map(withPageLabels)].filter(Boolean);
  byId("warnings").hidden = warnings.length === 0;
  setChildren(byId("warnings"), warnings, (text) => element("li", {}, text));

  const count = state.deleted;
  byId("deleted").hidden = count === 0;
  byId("deleted-count").textContent = `${count} deleted ${count === 1 ? "picture is" : "pictures are"} kept for a day.`;

  const [summary, list] = byId("fallbacks").children;
  byId("fallbacks").hidden = state.fallbacks.length === 0;
  summary.textContent = `The server has fallen back to something slower (${state.fallbacks.length})`;
  setChildren(list, state.fallbacks, ([device, stage, from, to, error, fix]) => {
    return element("li", {}, `${stage} on ${device} moved from ${from} to ${to}: ${error} Fix: ${fix}`);
  });
  setChildren(byId("stages").tBodies[0], state.stages, (cells) => {
    return element("tr", {}, ...cells.map((cell) => element("td", {}, cell)));
  });
}
