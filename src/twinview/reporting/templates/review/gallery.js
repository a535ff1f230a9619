/** @file The grid of one section. Only the cards near the viewport exist, so its cost does not grow with its size. */
import { createCard, hasSuggestion, updateCard } from "review/card.js";
import { pageData } from "review/page_data.js";

// Lengths in CSS pixels. The heights of a card's text match the style sheet.
const MIN_IMAGE_WIDTH = 168;
const MIN_COMPARED_IMAGE_WIDTH = 220; // Images that are side by side differ in details.
const GAP = 10;
const LABEL_AND_NAME_HEIGHT = 48;
const CAPTION_HEIGHT = 36;
const SUGGESTION_HEIGHT = 30;
const OVERSCAN = 400; // Cards this far outside the viewport exist, so that scrolling shows no blank rows.
// An image counts as on screen if this fraction of its height is visible.
const MIN_VISIBLE_FRACTION = 0.5;

const toolbar = document.querySelector("#toolbar");

export class Gallery {
  columnCount = 1;
  #cardWidth = 0;
  #imageHeight = 0;
  #rowHeight = 1;
  /** @type {Map<number, HTMLElement>} The cards that exist, by position. */
  #cards = new Map();

  /** Attach to the element of the section at `sectionIndex`. */
  constructor(sectionIndex) {
    const { items, itemsPerGroup } = pageData.sections[sectionIndex];
    this.element = document.querySelector(`#gallery-${sectionIndex}`);
    this.items = items;
    this.itemsPerGroup = itemsPerGroup;
  }

  /** Fit the grid to the element's width, and reserve the height of all its rows. */
  updateLayout() {
    const viewCount = this.items.some((item) => item.overlayUrl) ? 2 : 1;
    const imagesPerGroup = viewCount * this.itemsPerGroup;
    const minGroupWidth = imagesPerGroup * (imagesPerGroup > 1 ? MIN_COMPARED_IMAGE_WIDTH : MIN_IMAGE_WIDTH);
    const width = this.element.clientWidth + GAP;
    this.columnCount = this.itemsPerGroup * Math.max(1, Math.floor(width / (minGroupWidth + GAP)));
    this.#cardWidth = width / this.columnCount - GAP;
    this.#imageHeight = this.#cardWidth / viewCount;
    this.#rowHeight = this.#imageHeight + LABEL_AND_NAME_HEIGHT + GAP;
    if (this.items.some((item) => item.caption)) this.#rowHeight += CAPTION_HEIGHT;
    if (this.items.some(hasSuggestion)) this.#rowHeight += SUGGESTION_HEIGHT;
    this.element.style.height = `${Math.ceil(this.items.length / this.columnCount) * this.#rowHeight}px`;
    for (const [position, card] of this.#cards) this.#positionCard(card, position);
  }

  /** Compute the start and the end of the positions that need a card. It only reads the layout. */
  measureRange() {
    const { top } = this.element.getBoundingClientRect();
    const startRow = Math.max(0, Math.floor((-top - OVERSCAN) / this.#rowHeight));
    const endRow = Math.ceil((innerHeight - top + OVERSCAN) / this.#rowHeight);
    return [startRow * this.columnCount, Math.min(this.items.length, endRow * this.columnCount)];
  }

  /** Keep exactly the cards of a range from `measureRange`, and show their annotations and the selection. */
  renderCards([start, end], selection) {
    for (const [position, card] of this.#cards) {
      if (position >= start && position < end) continue;
      card.remove();
      this.#cards.delete(position);
    }
    const isActive = selection.gallery === this;
    for (let position = start; position < end; position++) {
      const card = this.#cards.get(position) ?? this.#addCard(position);
      card.ariaSelected = String(isActive && selection.positions.has(position));
      updateCard(card, this.items[position]);
    }
    this.element.setAttribute("aria-activedescendant", (isActive && this.#cards.get(selection.cursor)?.id) || "");
  }

  /** Check whether the user can see the image at `position`, which the toolbar may cover. */
  isOnScreen(position) {
    const top = this.#getCardTop(position);
    const visibleHeight = Math.min(top + this.#imageHeight, innerHeight) - Math.max(top, toolbar.offsetHeight);
    const maxVisibleHeight = Math.min(this.#imageHeight, innerHeight - toolbar.offsetHeight);
    return visibleHeight > 0 && visibleHeight >= MIN_VISIBLE_FRACTION * maxVisibleHeight;
  }

  /** Scroll by the shortest distance that shows the card at `position`. */
  scrollToCard(position) {
    const top = this.#getCardTop(position);
    const distanceBelowViewport = Math.max(0, top + this.#rowHeight - innerHeight);
    scrollBy(0, Math.min(distanceBelowViewport, top - toolbar.offsetHeight - GAP));
  }

  #getCardTop(position) {
    return this.element.getBoundingClientRect().top + Math.floor(position / this.columnCount) * this.#rowHeight;
  }

  #addCard(position) {
    const card = createCard(this.items[position]);
    card.id = `${this.element.id}-${position}`;
    card.dataset.position = position;
    card.ariaPosInSet = position + 1;
    card.ariaSetSize = this.items.length;
    this.#positionCard(card, position);
    this.#cards.set(position, card);
    this.element.append(card);
    return card;
  }

  #positionCard(card, position) {
    // The cards of a group are moved together, which leaves a wider gap between groups.
    const groupOffset = ((this.itemsPerGroup - 1) / 2 - (position % this.itemsPerGroup)) * (GAP - 2);
    Object.assign(card.style, {
      left: `${(position % this.columnCount) * (this.#cardWidth + GAP) + groupOffset}px`,
      top: `${Math.floor(position / this.columnCount) * this.#rowHeight}px`,
      width: `${this.#cardWidth}px`,
      height: `${this.#rowHeight - GAP}px`,
    });
    card.style.setProperty("--image-height", `${this.#imageHeight}px`);
  }
}

/** The galleries of the sections that have items, in page order. */
export const galleries = pageData.sections.flatMap(({ items }, index) => (items.length ? new Gallery(index) : []));
