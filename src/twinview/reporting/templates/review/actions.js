/** @file The edits of the selected images. None of them changes an image that is off screen. */
import { EXCLUDED } from "review/annotations.js";
import { hasSuggestion } from "review/card.js";
import { formatCount, showMessage } from "review/dom.js";
import { editLog } from "review/edit_log.js";
import { HAS_TAGS, splitLabel } from "review/labels.js";
import { selection } from "review/selection.js";
import { isViewerOpen } from "review/viewer.js";

/** Give the selected images a label, or clear theirs if it is null. Returns whether any was on screen. */
export function assignLabel(label) {
  return editSelection((rows) => ({ type: "setLabel", rows, label }), { advances: label !== null });
}

/** Assign a class to the selected images, or toggle a tag on them. Returns whether any was on screen. */
export function assignName(name) {
  if (!HAS_TAGS) return assignLabel(name);
  const lacksTag = (row) => !splitLabel(editLog.annotations.labels[row]).includes(name);
  return editSelection((rows) => ({ type: "setTag", rows, name, isPresent: rows.some(lacksTag) }), { advances: false });
}

/** Give the selected images a status, or remove it if all of them have it. */
export function toggleStatus(status) {
  editSelection((rows) => {
    const hasStatus = rows.every((row) => editLog.annotations.statuses[row] === status);
    return { type: "setStatus", rows, status: hasStatus ? "" : status };
  });
}

/** Accept the suggestion of each selected image. */
export function acceptSuggestions({ advances = true } = {}) {
  const { gallery } = selection;
  const positions = findVisiblePositions();
  const suggestedPositions = positions.filter((position) => hasSuggestion(gallery.items[position]));
  if (positions.length && !suggestedPositions.length) showMessage("The selected image has no suggestion.");
  for (const position of suggestedPositions) {
    const { row, suggestsExclusion, suggestedLabel } = gallery.items[position];
    const edit = suggestsExclusion
      ? { type: "setStatus", status: EXCLUDED }
      : { type: "setLabel", label: suggestedLabel };
    editLog.appendEdit({ ...edit, rows: [row] }, { gallery, position });
  }
  if (advances && suggestedPositions.length) selectNextCard(suggestedPositions.at(-1), hasSuggestion);
}

/** Revert this tab's latest edit, and show the image that it changed. */
export function undoEdit() {
  if (!editLog.canUndo) return;
  const context = editLog.undoEdit();
  showMessage("Reverted the last change.");
  if (context) selection.revealCard(context.gallery, context.position);
}

function editSelection(createEdit, { advances = true } = {}) {
  const { gallery } = selection;
  const positions = findVisiblePositions();
  if (!positions.length) return false;
  const rows = positions.map((position) => gallery.items[position].row);
  const isPending = (row) => editLog.annotations.isPending(row);
  const wasPending = rows.some(isPending);
  editLog.appendEdit(createEdit(rows), { gallery, position: positions[0] });
  // While labeling, the cursor skips finished images, so that the next key cannot overwrite one.
  if (advances) selectNextCard(positions.at(-1), (item) => !wasPending || isPending(item.row));
  return true;
}

/** List the selected positions that are on screen, in ascending order, and tell the user about the others. */
function findVisiblePositions() {
  const { gallery, cursor } = selection;
  showMessage("");
  if (isViewerOpen()) return [cursor];
  const positions = [...selection.positions].filter((position) => gallery.isOnScreen(position));
  const hiddenCount = selection.positions.size - positions.length;
  if (hiddenCount && positions.length) {
    showMessage(`Left unchanged, because off screen: ${formatCount(hiddenCount, "selected image")}.`, {
      isError: true,
    });
  } else if (hiddenCount) {
    showMessage("Nothing was changed, because the selected image was off screen.", { isError: true });
    selection.revealCard();
  }
  return positions.sort((first, second) => first - second);
}

/** Select the first item after `position` that satisfies `predicate`. The cursor never leaves its gallery this way. */
function selectNextCard(position, predicate) {
  const { gallery } = selection;
  const nextPosition = gallery.items.findIndex((item, other) => other > position && predicate(item));
  selection.revealCard(gallery, nextPosition < 0 ? position : nextPosition);
}
