// Stores values in the browser, across reloads. A browser may forbid that, and the page then works without it.

const FORMAT = 1; // of the values in localStorage; one that names no format is of format 1
export let problem = null; // why values aren't stored, in words for the visitor

function result(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

async function openDatabase() {
  const opening = indexedDB.open("sdgraph", 1);
  opening.onupgradeneeded = () => opening.result.createObjectStore("kept");
  return result(opening);
}

const database = openDatabase().catch(() => null);

async function use(mode, action) {
  try {
    return await result(action((await database).transaction("kept", mode).objectStore("kept")));
  } catch {
    return undefined;
  }
}

// These two use IndexedDB, since pictures don't fit into localStorage. `store` gives undefined if it has failed.
export const retrieve = (key) => use("readonly", (table) => table.get(key));
export const store = (key, value) => use("readwrite", (table) => table.put(value, key));

// These two use localStorage, which writes at once. So even the last keystroke before a reload is kept.
export function retrieveSmall(key) {
  try {
    const value = JSON.parse(localStorage.getItem(key));
    if (!(value?.format > FORMAT)) return value;
    problem = "This browser's stored settings are from a newer sdgraph. Your changes here aren't stored.";
  } catch (error) {
    if (!(error instanceof SyntaxError)) problem = "This browser doesn't let the page store your settings.";
  }
  return null;
}

export function storeSmall(key, value) {
  try {
    if (!problem) localStorage.setItem(key, JSON.stringify({ format: FORMAT, ...value }));
  } catch {
    problem = "This browser doesn't let the page store your settings.";
  }
}
