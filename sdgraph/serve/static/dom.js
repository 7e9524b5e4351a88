export const byId = (id) => document.getElementById(id);

// Text only ever becomes text nodes, so a prompt or an error can't add markup.
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Replaces a menu's options, and keeps its selection if possible. `first` labels an option whose value is empty.
export function setOptions(select, names, first) {
  const chosen = select.value;
  const options = names.map((name) => new Option(name, name));
  select.replaceChildren(...(first ? [new Option(first, "")] : []), ...options);
  if (names.includes(chosen)) select.value = chosen;
}

// Shows one child for each item. The children stay while the items are equal, so a click or a selection isn't lost.
export function setChildren(parent, items, makeChild) {
  const json = JSON.stringify(items);
  if (parent.shownItems !== json) parent.replaceChildren(...items.map(makeChild));
  parent.shownItems = json;
}

export const labelOf = (field) => field.parentElement.firstChild.textContent.trim();

export function showNote(text) {
  byId("note").textContent = text;
  byId("note").hidden = !text;
}

let shownError = null;

export function clearOfflineError() {
  if (shownError?.isOffline) showError(null);
}

export function showError(error) {
  shownError = error;
  byId("error").textContent = error?.message ?? "";
  byId("error").hidden = !error;
  for (const marked of document.querySelectorAll("[aria-invalid]")) marked.removeAttribute("aria-invalid");
  const field = typeof error?.field === "string" ? byId(error.field) : error?.field;
  if (field) {
    field.setAttribute("aria-invalid", "true");
    field.closest("details")?.setAttribute("open", "");
    field.focus();
    field.scrollIntoView({ block: "center" });
  }
}

export const showingErrors = (action) => async (event) => {
  try {
    showError(null);
    showNote("");
    await action(event);
  } catch (error) {
    showError(error);
  }
};

// An error about a field goes when the visitor changes that field.
document.addEventListener("input", ({ target }) => target.ariaInvalid && showError(null));

// Calls `action` with each chosen file. The input is cleared, so that choosing the same file again also calls it.
export function onFile(input, action) {
  input.onchange = showingErrors(async () => {
    const [file] = input.files;
    input.value = "";
    if (file) await action(file);
  });
}
