/** @file The toolbar's class buttons, and its fields for adding a class, finding one by name and entering a value. */
import { assignLabel, assignName } from "review/actions.js";
import { addEnterListener, createElement, formatCount, getColor, showMessage } from "review/dom.js";
import { editLog } from "review/edit_log.js";
import {
  HAS_TAGS,
  HAS_VALUES,
  describeInvalidName,
  findEquivalentName,
  normalizeName,
  parseValue,
} from "review/labels.js";
import { selection } from "review/selection.js";

/** The key of each of the first classes. */
export const CLASS_KEYS = "1234567890";

const newClassInput = document.querySelector("#new-class-input");
const searchInput = document.querySelector("#search-input");
const valueInput = document.querySelector("#value-input");
const buttonList = document.querySelector("#class-buttons");

/** Connect the fields of the page's task. */
export function initializeClassBar() {
  if (HAS_VALUES) {
    addEnterListener(valueInput, submitValue);
    // Digits that were not confirmed would otherwise start the value of the next image.
    valueInput.addEventListener("blur", () => {
      valueInput.value = "";
    });
    return;
  }
  addEnterListener(newClassInput, submitNewClass);
  addEnterListener(searchInput, submitSearch);
  searchInput.addEventListener("input", renderClassBar);
  searchInput.addEventListener("blur", clearSearch);
}

/** Begin typing a value, whose first character was pressed outside the field. */
export function startValue(character) {
  valueInput.value = character;
  valueInput.focus();
}

/** Show a button for each class that matches the search field, and report a class that the reader would refuse. */
export function renderClassBar() {
  if (HAS_VALUES) return;
  const { classes } = editLog.annotations;
  const counts = editLog.annotations.countNames();
  const names = searchClasses();
  const focusedName = buttonList.contains(document.activeElement) ? document.activeElement.value : null;
  const buttons = names.map((name) => createClassButton(name, classes.indexOf(name), counts.get(name)));
  if (searchInput.value.trim()) buttons[0]?.classList.add("best-match");
  buttonList.replaceChildren(...buttons);
  buttons[names.indexOf(focusedName)]?.focus();
  // The dataset's own classes, such as directory names, were not typed here.
  const problem = classes.filter(Boolean).map(describeInvalidName).find(Boolean);
  document.querySelector("#class-warning").textContent = problem ? `${problem} Rename it before you save.` : "";
}

/** List the classes that contain the search text: an exact match first, and then those that start with it. */
function searchClasses() {
  const text = normalizeName(searchInput.value);
  const query = text.toLowerCase();
  const names = editLog.annotations.classes.filter((name) => name && name.toLowerCase().includes(query));
  const criteria = [
    (name) => name === text,
    (name) => name.toLowerCase() === query,
    (name) => name.toLowerCase().startsWith(query),
  ];
  return [...new Set([...criteria.flatMap((criterion) => names.filter(criterion)), ...names])];
}

function createClassButton(name, classIndex, count) {
  const button = createElement("button", { value: name }, createElement("bdi", {}, name));
  if (classIndex < CLASS_KEYS.length) button.prepend(createElement("kbd", {}, CLASS_KEYS[classIndex]));
  button.append(createElement("small", {}, count.toLocaleString("en")));
  button.style.setProperty("--color", getColor(classIndex));
  button.addEventListener("click", () => {
    if (assignName(name)) clearSearch();
  });
  return button;
}

// The two text fields keep the focus after Enter, because the letters of the next name would otherwise be shortcuts.

function submitNewClass() {
  const name = normalizeName(newClassInput.value);
  if (!name) return selection.focusGallery();
  const problem = describeInvalidName(name);
  const existingName = findEquivalentName(name, editLog.annotations.classes);
  if (problem) {
    newClassInput.select();
    return showMessage(problem, { isError: true });
  }
  newClassInput.value = "";
  if (existingName) return showMessage(`“${existingName}” already exists.`, { isError: true });
  editLog.appendEdit({ type: "addClass", name });
  const labeledCount = editLog.annotations.labels.filter((label) => label !== null).length;
  const remark =
    HAS_TAGS && labeledCount ? ` It counts as absent from ${formatCount(labeledCount, "labeled image")}.` : "";
  showMessage(`Added “${name}”.${remark} Type the next name, or press Esc to start labeling.`);
}

function submitSearch() {
  if (!searchInput.value.trim()) return selection.focusGallery();
  const [name] = searchClasses();
  if (name === undefined) showMessage(`No name contains “${searchInput.value}”.`, { isError: true });
  else if (assignName(name)) clearSearch();
}

function clearSearch() {
  if (!searchInput.value) return;
  searchInput.value = "";
  renderClassBar();
}

function submitValue() {
  const label = parseValue(valueInput.value);
  if (label === null) {
    showMessage(`“${valueInput.value}” is not a number such as 12.5. Use no comma and no unit.`, { isError: true });
  } else if (assignLabel(label)) {
    selection.focusGallery();
  }
}
