/** @file Maps keys, toolbar buttons and clicks on cards to actions. */
import { acceptSuggestions, assignLabel, assignName, toggleStatus, undoEdit } from "review/actions.js";
import { EXCLUDED, UNSURE } from "review/annotations.js";
import { CLASS_KEYS, startValue } from "review/class_bar.js";
import { openClassDialog } from "review/class_dialog.js";
import { editLog } from "review/edit_log.js";
import { galleries } from "review/gallery.js";
import { HAS_VALUES, NO_TAGS } from "review/labels.js";
import { saveManifest } from "review/saving.js";
import { selection } from "review/selection.js";
import { isViewerOpen, toggleViewer } from "review/viewer.js";

// The actions of the toolbar's buttons, by `data-action`. Each button's `aria-keyshortcuts` lists its keys.
const BUTTON_ACTIONS = {
  accept: () => acceptSuggestions(),
  "no-tags": () => assignLabel(NO_TAGS),
  unsure: () => toggleStatus(UNSURE),
  exclude: () => toggleStatus(EXCLUDED),
  clear: () => assignLabel(null),
  enlarge: toggleViewer,
  undo: undoEdit,
  "edit-classes": openClassDialog,
};
const VALUE_START_PATTERN = /^[\d.+-]$/;

const toolbar = document.querySelector("#toolbar");
const shortcutControls = [...toolbar.querySelectorAll("[aria-keyshortcuts]")];

/** Add the event listeners. */
export function initializeControls() {
  document.addEventListener("keydown", handleKeyDown);
  for (const button of toolbar.querySelectorAll("[data-action]")) {
    button.addEventListener("click", BUTTON_ACTIONS[button.dataset.action]);
  }
  // A clicked button must not take the focus, or Space would press it again instead of enlarging the image.
  toolbar.addEventListener("mousedown", (event) => {
    if (!event.target.closest("button")) return;
    event.preventDefault();
    // Leaving the search field would replace the class buttons before the click arrives.
    const isSearchResult = event.target.closest("#class-buttons") && document.activeElement.id === "search-input";
    if (!isSearchResult) selection.focusGallery();
  });
  for (const button of document.querySelectorAll("dialog .close")) {
    button.addEventListener("click", () => button.closest("dialog").close());
  }
  for (const gallery of galleries) initializeGallery(gallery);
}

function initializeGallery(gallery) {
  gallery.element.addEventListener("click", (event) => {
    const card = event.target.closest(".card");
    if (!card) return;
    const position = Number(card.dataset.position);
    if (event.target.matches(".suggestion")) {
      selection.revealCard(gallery, position);
      acceptSuggestions({ advances: false });
    } else {
      selection.selectCard(gallery, position, event);
    }
  });
  gallery.element.addEventListener("dblclick", (event) => {
    if (event.target.closest(".views")) toggleViewer();
  });
  gallery.element.addEventListener("keyup", (event) => {
    if (event.key === "Tab") selection.revealCard(gallery, gallery === selection.gallery ? selection.cursor : 0);
  });
}

function handleKeyDown(event) {
  if (event.altKey || event.isComposing || document.querySelector("dialog[open]")) return;
  const action = findKeyAction(event);
  if (!action) return;
  event.preventDefault();
  // A key that is held down would edit images faster than the user sees them.
  if (!event.repeat || event.key.startsWith("Arrow")) action();
}

/** Find what a key does. Returns undefined for a key that is left to the browser. */
function findKeyAction(event) {
  const { key, target } = event;
  const hasModifier = event.ctrlKey || event.metaKey;
  if (hasModifier && key.toLowerCase() === "s") return saveManifest;
  if (target.matches("input")) return key === "Escape" ? () => selection.focusGallery() : undefined;
  if (hasModifier) return { z: undoEdit, a: () => selection.selectVisibleCards() }[key.toLowerCase()];
  if (target.matches("button, summary, a") && ["Enter", " "].includes(key)) return undefined;
  if (HAS_VALUES && VALUE_START_PATTERN.test(key)) return () => startValue(key);
  return findNavigationAction(event) ?? findEditAction(event);
}

function findNavigationAction(event) {
  const { gallery } = selection;
  const verticalStep = isViewerOpen() ? 1 : gallery.columnCount;
  return {
    ArrowLeft: () => selection.moveCursor(-1, event),
    ArrowRight: () => selection.moveCursor(1, event),
    ArrowUp: () => selection.moveCursor(-verticalStep, event),
    ArrowDown: () => selection.moveCursor(verticalStep, event),
    Enter: () => selection.revealCard(gallery, selection.cursor + 1),
    Home: () => selection.revealCard(gallery, 0),
    End: () => selection.revealCard(gallery, gallery.items.length - 1),
    Escape: isViewerOpen() ? toggleViewer : undefined,
  }[event.key];
}

function findEditAction(event) {
  // The top row is matched by position, because some keyboard layouts need Shift for its digits. The keypad is not,
  // because without Num Lock its 3 is Page Down.
  const digit = /^Digit(\d)$/.exec(event.code)?.[1] ?? event.key;
  const className = editLog.annotations.classes[CLASS_KEYS.indexOf(digit)];
  if (className) return () => assignName(className);
  const key = event.key === " " ? "space" : event.key.toLowerCase();
  const control = shortcutControls.find((element) =>
    element.getAttribute("aria-keyshortcuts").toLowerCase().split(" ").includes(key),
  );
  return control && (() => (control.matches("input") ? control.focus() : control.click()));
}
