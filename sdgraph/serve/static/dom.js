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

export function showError(error) {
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
    await action(event);
  } catch (error) {
    showError(error);
  }
};

// Calls `action` with each chosen file. The input is cleared, so that choosing the same file again also calls it.
export function onFile(input, action) {
  input.onchange = showingErrors(async () => {
    const [file] = input.files;
    input.value = "";
    if (file) await action(file);
  });
}
