/** @file Starts the page, and renders it whenever the annotations, the selection or the viewport change. */
import { EXCLUDED, UNSURE } from "review/annotations.js";
import { initializeClassBar, renderClassBar } from "review/class_bar.js";
import { initializeClusters, renderClusterForms } from "review/clusters.js";
import { initializeControls } from "review/controls.js";
import { editLog } from "review/edit_log.js";
import { galleries } from "review/gallery.js";
import { pageData } from "review/page_data.js";
import { initializeSaving, renderSaveStatus } from "review/saving.js";
import { selection } from "review/selection.js";
import { renderViewer } from "review/viewer.js";

function renderGalleries() {
  // All measurements precede all changes, so that the browser computes the layout once.
  const ranges = galleries.map((gallery) => gallery.measureRange());
  for (const [index, gallery] of galleries.entries()) gallery.renderCards(ranges[index], selection);
  renderViewer();
}

function updateLayout() {
  for (const gallery of galleries) gallery.updateLayout();
  renderGalleries();
}

function formatProgress() {
  const { labels, statuses } = editLog.annotations;
  const countRows = (predicate) => labels.reduce((count, _, row) => count + Number(predicate(row)), 0);
  const labeledCount = countRows((row) => labels[row] !== null && !statuses[row]);
  const otherCounts = {
    unsure: countRows((row) => statuses[row] === UNSURE),
    excluded: countRows((row) => statuses[row] === EXCLUDED),
    changed: countRows((row) => pageData.labels[row] !== null && pageData.labels[row] !== labels[row]),
  };
  const parts = Object.entries(otherCounts)
    .filter(([, count]) => count)
    .map(([name, count]) => `${count.toLocaleString("en")} ${name}`);
  return [`${labeledCount.toLocaleString("en")} of ${labels.length.toLocaleString("en")} labeled`, ...parts].join(", ");
}

function renderPage() {
  renderClassBar();
  renderClusterForms();
  renderSaveStatus();
  document.querySelector("#progress").textContent = formatProgress();
  document.querySelector("[data-action=undo]").disabled = !editLog.canUndo;
  renderGalleries();
}

/** After a reload, continue at the first image that is still to be labeled. */
function resumeLabeling() {
  if (!editLog.hasUnsavedEdits && !editLog.lastSave) return;
  for (const gallery of galleries) {
    const position = gallery.items.findIndex((item) => editLog.annotations.isPending(item.row));
    if (position >= 0) return selection.revealCard(gallery, position);
  }
}

history.scrollRestoration = "manual";
initializeClassBar();
initializeClusters();
initializeSaving();
initializeControls();
editLog.addEventListener("change", renderPage);
selection.addEventListener("change", renderGalleries);
addEventListener("scroll", renderGalleries);
addEventListener("resize", updateLayout);
document.addEventListener("toggle", renderGalleries, { capture: true }); // Closing a <details> moves the galleries.
updateLayout();
renderPage();
resumeLabeling();
