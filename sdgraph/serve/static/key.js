// Asks for the server's key. The server answers the right one with a cookie, which later calls send.

import { byId } from "./dom.js";

let asking = null;

// `signIn` sends a key, and tells whether it was right. Calls that are refused at the same time share one question.
export function askForKey(signIn) {
  asking ??= ask(signIn).finally(() => (asking = null));
  return asking;
}

async function ask(signIn) {
  const inAddress = new URL(document.URL).password; // as in http://me:KEY@host/
  if (inAddress && (await signIn(unescaped(inAddress)))) return;
  const [dialog, message] = [byId("key-dialog"), byId("key-error")];
  dialog.onclose = () => dialog.showModal(); // Escape would leave a page that can do nothing
  dialog.showModal();
  await new Promise((resolve) => {
    byId("key-form").onsubmit = async (event) => {
      event.preventDefault();
      try {
        if (await signIn(byId("key").value)) return resolve();
        message.textContent = "That key is wrong. Ask whoever started this server for it.";
      } catch (error) {
        message.textContent = error.message;
      }
      byId("key").select();
    };
  });
  byId("key").value = message.textContent = "";
  dialog.onclose = null;
  dialog.close();
}

function unescaped(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text; // it has a % of its own
  }
}
