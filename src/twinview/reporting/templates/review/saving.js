/** @file Downloading the manifest, and telling the user which file is current. */
import { editLog } from "review/edit_log.js";
import { formatManifest } from "review/manifest.js";
import { pageData } from "review/page_data.js";
import { selection } from "review/selection.js";

const SECOND_MILLISECONDS = 1000;

const textDialog = document.querySelector("#text-dialog");

/** Download the manifest under a name that no earlier save has, so that the browser does not rename it. */
export function saveManifest() {
  selection.focusGallery(); // This applies a cluster name that is still being typed.
  editLog.loadEntries();
  const time = Math.max(Date.now(), (editLog.lastSave?.time ?? 0) + SECOND_MILLISECONDS);
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([formatManifest(editLog.annotations)], { type: "text/csv" }));
  link.download = `${pageData.filenameStem}-${formatTimestamp(new Date(time))}.csv`;
  link.click();
  editLog.recordSave(link.download, time);
}

/** Show the latest file with the command that reads it, and whether progress is stored. */
export function renderSaveStatus() {
  const { lastSave, hasUnsavedEdits, isStored } = editLog;
  document.querySelector("#storage-warning").hidden = isStored;
  document.querySelector("#save-status").hidden = !lastSave;
  if (!lastSave) return;
  const summary = document.querySelector("#save-summary");
  summary.textContent = hasUnsavedEdits
    ? `${lastSave.filename} lacks your latest changes. Save again.`
    : "Saved to your downloads. Next:";
  summary.classList.toggle("error", hasUnsavedEdits);
  const command = document.querySelector("#next-command");
  command.textContent = pageData.nextCommand.join(lastSave.filename);
  command.hidden = hasUnsavedEdits;
}

/** Connect the controls for saving. */
export function initializeSaving() {
  document.querySelector("#save-button").addEventListener("click", saveManifest);
  // A sandboxed frame may block downloads, which a script cannot detect.
  document.querySelector("#text-button").addEventListener("click", () => {
    const textArea = textDialog.querySelector("textarea");
    textArea.value = formatManifest(editLog.annotations);
    textDialog.showModal();
    textArea.select();
  });
  addEventListener("beforeunload", (event) => {
    if (editLog.hasUnsavedEdits && !editLog.isStored) event.preventDefault();
  });
}

/** Format the local time as in 20260131-174502, which sorts chronologically. */
function formatTimestamp(date) {
  const joinFields = (...fields) => fields.map((field) => String(field).padStart(2, "0")).join("");
  const day = joinFields(date.getFullYear(), date.getMonth() + 1, date.getDate());
  return `${day}-${joinFields(date.getHours(), date.getMinutes(), date.getSeconds())}`;
}
