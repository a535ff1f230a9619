/** @file The dialog for renaming, merging and deleting classes. Each button states how many labels it changes. */
import { addEnterListener, createElement, formatCount } from "review/dom.js";
import { editLog } from "review/edit_log.js";
import { describeInvalidName, findEquivalentName, normalizeName } from "review/labels.js";

const dialog = document.querySelector("#class-dialog");

export function openClassDialog() {
  renderClassList("");
  dialog.showModal();
}

function renderClassList(message) {
  const counts = editLog.annotations.countNames();
  const rows = editLog.annotations.classes.filter(Boolean).map((name) => createClassRow(name, counts.get(name)));
  dialog.querySelector("ul").replaceChildren(...rows);
  showDialogMessage(message, false);
}

function showDialogMessage(text, isError) {
  const message = dialog.querySelector("[role=status]");
  message.textContent = text;
  message.classList.toggle("error", isError);
}

function createClassRow(name, count) {
  const labelCount = formatCount(count, "label");
  const input = createElement("input", { value: name, ariaLabel: `New name of ${name}` });
  const renameButton = createElement("button", { className: "rename", disabled: true }, "Rename");
  const deleteButton = createElement("button", { className: "delete" }, `Delete with ${labelCount}`);
  let newName = name;

  const replaceClass = (replacement, message) => {
    editLog.appendEdit({ type: "replaceClass", name, newName: replacement });
    renderClassList(message);
    dialog.querySelector(".close").focus();
  };
  input.addEventListener("input", () => {
    const typedName = normalizeName(input.value);
    const otherNames = editLog.annotations.classes.filter((other) => other && other !== name);
    const mergeTarget = findEquivalentName(typedName, otherNames);
    const problem = typedName && describeInvalidName(typedName);
    newName = mergeTarget ?? typedName;
    showDialogMessage(problem ?? "", true);
    renameButton.textContent = mergeTarget ? `Merge ${labelCount} into ${mergeTarget}` : "Rename";
    renameButton.disabled = !typedName || typedName === name || Boolean(problem);
  });
  addEnterListener(input, () => renameButton.click());
  renameButton.addEventListener("click", () =>
    replaceClass(newName, `“${name}” is now “${newName}” in ${labelCount}.`),
  );
  deleteButton.addEventListener("click", () => replaceClass(null, `Removed “${name}” from ${labelCount}.`));
  return createElement("li", {}, input, renameButton, deleteButton);
}
