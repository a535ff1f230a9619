/** @file The card that shows one item: its images, its label and its suggestion. */
import { EXCLUDED, UNSURE } from "review/annotations.js";
import { createElement, getColor } from "review/dom.js";
import { editLog } from "review/edit_log.js";
import { formatLabel, splitLabel } from "review/labels.js";
import { pageData } from "review/page_data.js";

const STATUS_NAMES = { [UNSURE]: "unsure", [EXCLUDED]: "excluded" };

/** Check whether an item suggests a label or an exclusion. */
export function hasSuggestion(item) {
  return item.suggestsExclusion || item.suggestedLabel !== null;
}

/** Create a card. `updateCard` fills in the parts that depend on the annotations. */
export function createCard(item) {
  const { name, url } = pageData.images[item.row];
  const views = [createImage(item.detailUrl || url, url ? "" : "Unreadable image")];
  if (item.overlayUrl) views.push(createImage(item.overlayUrl, "Heat map"));
  const split = pageData.heldOutSplits[item.row];
  if (split) views.push(createElement("span", { className: "split" }, split));
  const card = createElement(
    "div",
    { className: "card", role: "option" },
    createElement("div", { className: "views" }, ...views),
    createElement("div", { className: "label" }),
    // The element is right-to-left, so that a long path loses its start and not its file name.
    createElement("div", { className: "name", title: name }, createElement("bdi", {}, name)),
  );
  if (item.caption) card.append(createElement("div", { className: "caption", title: item.caption }, item.caption));
  if (hasSuggestion(item)) {
    const text = item.suggestsExclusion ? "Exclude this copy" : `Accept ${formatLabel(item.suggestedLabel)}`;
    card.append(createElement("button", { className: "suggestion", tabIndex: -1, title: text }, text));
  }
  return card;
}

/** Show the current label and status of `item` on its card. */
export function updateCard(card, item) {
  const { labels, statuses } = editLog.annotations;
  card.classList.toggle("excluded", statuses[item.row] === EXCLUDED);
  renderLabel(card.querySelector(".label"), item.row);
  if (!hasSuggestion(item)) return;
  const isAccepted = item.suggestsExclusion
    ? statuses[item.row] === EXCLUDED
    : labels[item.row] === item.suggestedLabel;
  card.querySelector(".suggestion").disabled = isAccepted;
}

/** Write a row's status, its label and the earlier label that this replaces into `element`. */
export function renderLabel(element, row) {
  const { classes, labels, statuses } = editLog.annotations;
  const label = labels[row];
  const earlierLabel = pageData.labels[row];
  const parts = [STATUS_NAMES[statuses[row]]];
  if (label !== null) parts.push(formatLabel(label));
  if (earlierLabel !== null && earlierLabel !== label) parts.push(`was ${formatLabel(earlierLabel)}`);
  element.textContent = parts.filter(Boolean).join(" · ");
  element.title = element.textContent;
  element.dataset.state = STATUS_NAMES[statuses[row]] ?? (label === null ? "unlabeled" : "labeled");
  const names = splitLabel(label);
  element.style.setProperty("--color", names.length === 1 ? getColor(classes.indexOf(names[0])) : "");
}

function createImage(src, alt) {
  return createElement("img", { src, alt, draggable: false });
}
