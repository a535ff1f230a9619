/** @file The enlarged view of the image at the cursor. It is part of the toolbar, whose controls stay usable. */
import { renderLabel } from "review/card.js";
import { createElement } from "review/dom.js";
import { pageData } from "review/page_data.js";
import { selection } from "review/selection.js";

const viewer = document.querySelector("#viewer");
let shownItem = null;

export function isViewerOpen() {
  return !viewer.hidden;
}

/** Open or close the viewer. The selection shrinks to the one image that it shows. */
export function toggleViewer() {
  viewer.hidden = !viewer.hidden;
  selection.revealCard();
}

/** Show the item at the cursor, if the viewer is open. */
export function renderViewer() {
  if (!isViewerOpen()) return;
  const { item, cursor, gallery } = selection;
  const image = pageData.images[item.row];
  renderLabel(viewer.querySelector(".label"), item.row);
  if (item === shownItem) return;
  shownItem = item;
  const description = [`${cursor + 1} of ${gallery.items.length}`, image.name, item.caption];
  viewer.querySelector(".description").textContent = description.filter(Boolean).join(" · ");
  const views = [image.url, item.overlayUrl, item.detailUrl].filter(Boolean).map(createView);
  viewer.querySelector(".views").replaceChildren(...views);
  if (image.url && image.originalUrl) loadOriginal(views[0].firstChild, image.originalUrl);
}

/** Create an image that a click magnifies, around a point that follows the pointer. */
function createView(src) {
  const image = createElement("img", { src, alt: "", draggable: false });
  const view = createElement("div", {}, image);
  view.addEventListener("click", () => view.classList.toggle("magnified"));
  view.addEventListener("pointermove", (event) => {
    const { left, top } = view.getBoundingClientRect();
    image.style.transformOrigin = `${event.clientX - left}px ${event.clientY - top}px`;
  });
  return view;
}

/** Replace a thumbnail with the full-resolution file. On another computer the file is absent, and nothing changes. */
function loadOriginal(image, url) {
  if (location.protocol !== "file:") return;
  const original = createElement("img", { src: url });
  original.addEventListener("load", () => {
    image.src = url;
  });
}
