/** @file The controls that only the page of `cluster` has: the map, and the field that names each cluster. */
import { addEnterListener, createElement, formatCount, getColor, showMessage } from "review/dom.js";
import { editLog } from "review/edit_log.js";
import { galleries } from "review/gallery.js";
import { HAS_VALUES, describeInvalidName, normalizeName, parseValue } from "review/labels.js";
import { pageData } from "review/page_data.js";
import { selection } from "review/selection.js";

const forms = [...document.querySelectorAll(".cluster-form")].map((element) => ({
  element,
  sectionIndex: Number(element.dataset.sectionIndex),
  input: element.querySelector(".cluster-name"),
  button: element.querySelector("button"),
  checkbox: element.querySelector("[type=checkbox]"),
  renderedName: "",
}));

/** Fill in the map, and connect the forms. */
export function initializeClusters() {
  for (const cell of document.querySelectorAll("#map button")) initializeMapCell(cell);
  for (const form of forms) {
    addEnterListener(form.input, () => submitClusterName(form));
    form.button.addEventListener("click", () => submitClusterName(form));
    // A name that stayed in its field without being applied would look as if it were.
    form.element.addEventListener("focusout", (event) => {
      const hasLeftForm = document.hasFocus() && !form.element.contains(event.relatedTarget);
      if (hasLeftForm && normalizeName(form.input.value) !== form.renderedName) submitClusterName(form);
    });
    form.input.addEventListener("keydown", (event) => {
      if (event.key === "Escape") form.input.value = form.renderedName;
    });
    form.checkbox?.addEventListener("change", renderClusterForms);
  }
}

/** Show each cluster's name, and the number of images that naming it labels. */
export function renderClusterForms() {
  for (const form of forms) {
    const name = editLog.annotations.clusterNames.get(form.sectionIndex) ?? "";
    if (name !== form.renderedName) form.input.value = name; // Otherwise, text that is being typed stays.
    form.renderedName = name;
    form.button.textContent = `Label ${formatCount(countTargets(form), "image")}`;
  }
}

/** Show a cell's image, and make a click select that image in its cluster. */
function initializeMapCell(cell) {
  // Every cluster has items, so its section index is also the index of its gallery.
  const sectionIndex = Number(cell.dataset.sectionIndex);
  const position = Number(cell.dataset.position);
  const gallery = galleries[sectionIndex];
  const { name, url } = pageData.images[gallery.items[position].row];
  cell.title = name;
  cell.style.setProperty("--color", getColor(sectionIndex));
  cell.prepend(createElement("img", { src: url, alt: "", loading: "lazy", draggable: false }));
  cell.addEventListener("click", () => {
    selection.focusGallery();
    selection.revealCard(gallery, position);
  });
}

function countTargets({ sectionIndex, checkbox }) {
  return editLog.annotations.listClusterTargets(sectionIndex, checkbox?.checked).length;
}

function submitClusterName(form) {
  const { sectionIndex, input, checkbox } = form;
  const name = normalizeName(input.value);
  let problem = name && describeInvalidName(name);
  if (HAS_VALUES) problem = name && parseValue(name) === null && `“${name}” is not a number.`;
  if (problem) return showMessage(problem, { isError: true });
  const label = HAS_VALUES && name ? parseValue(name) : name;
  const edit = { type: "nameCluster", sectionIndex, name: label, replacesLabels: Boolean(checkbox?.checked) };
  editLog.appendEdit(edit, { gallery: galleries[sectionIndex], position: 0 });
  input.value = form.renderedName; // The class may have another spelling than the typed one.
  if (!name) return showMessage(`Removed the name of cluster ${sectionIndex + 1}.`);
  const targetCount = countTargets(form);
  const otherCount = pageData.sections[sectionIndex].clusterRows.length - targetCount;
  const remark = otherCount ? ` Unchanged, because already labeled, marked or held out: ${otherCount}.` : "";
  showMessage(`Labeled ${formatCount(targetCount, "image")} as “${input.value}”.${remark}`);
}
