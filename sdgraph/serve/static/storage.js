// Stores values across reloads. It uses IndexedDB, since pictures don't fit into localStorage.

function result(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

const opening = indexedDB.open("sdgraph", 1);
opening.onupgradeneeded = () => opening.result.createObjectStore("kept");
const database = result(opening);

async function use(mode, action) {
  try {
    return await result(action((await database).transaction("kept", mode).objectStore("kept")));
  } catch {
    return undefined; // a browser may forbid storage, and the page works without it
  }
}

export const retrieve = (key) => use("readonly", (table) => table.get(key));
export const store = (key, value) => use("readwrite", (table) => table.put(value, key));
