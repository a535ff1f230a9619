/** @file The selected images, which all belong to one gallery. */
import { galleries } from "review/gallery.js";

/** Dispatches "change" whenever it is set. */
class Selection extends EventTarget {
  gallery = galleries[0];
  /** The position that the arrow keys move from, and that the viewer shows. */
  cursor = 0;
  positions = new Set([0]);
  /** The position where a range starts. */
  #anchor = 0;

  get item() {
    return this.gallery.items[this.cursor];
  }

  /** Move the cursor to a card. With Shift, select the range up to it. With Ctrl or Meta, toggle it. */
  selectCard(gallery, position, { shiftKey = false, ctrlKey = false, metaKey = false } = {}) {
    const isSameGallery = gallery === this.gallery;
    this.gallery = gallery;
    this.cursor = Math.max(0, Math.min(gallery.items.length - 1, position));
    if (shiftKey && isSameGallery) {
      const start = Math.min(this.#anchor, this.cursor);
      const length = Math.abs(this.#anchor - this.cursor) + 1;
      this.positions = new Set(Array.from({ length }, (_, offset) => start + offset));
    } else {
      this.#anchor = this.cursor;
      if (!isSameGallery || !(ctrlKey || metaKey)) this.positions = new Set([this.cursor]);
      else if (this.positions.size === 1 || !this.positions.delete(this.cursor)) this.positions.add(this.cursor);
    }
    this.dispatchEvent(new Event("change"));
  }

  /** Select one card, scroll to it, and give its gallery the keyboard focus unless the user is typing. */
  revealCard(gallery = this.gallery, position = this.cursor, modifiers = {}) {
    this.selectCard(gallery, position, modifiers);
    gallery.scrollToCard(this.cursor);
    if (!document.activeElement.matches("input")) this.focusGallery();
    this.dispatchEvent(new Event("change"));
  }

  /** Move the cursor by `offset` positions. From the edge of a gallery it continues in the adjacent one. */
  moveCursor(offset, { shiftKey = false } = {}) {
    const direction = Math.sign(offset);
    const isAtEdge = this.cursor === (direction > 0 ? this.gallery.items.length - 1 : 0);
    const adjacentGallery = galleries[galleries.indexOf(this.gallery) + direction];
    if (isAtEdge && adjacentGallery && !shiftKey) {
      this.revealCard(adjacentGallery, direction > 0 ? 0 : adjacentGallery.items.length - 1);
    } else {
      this.revealCard(this.gallery, this.cursor + offset, { shiftKey });
    }
  }

  /** Select the cards of the current gallery that are on screen, if there are any. */
  selectVisibleCards() {
    const positions = [...this.gallery.items.keys()].filter((position) => this.gallery.isOnScreen(position));
    if (!positions.length) return;
    this.selectCard(this.gallery, positions[0]);
    this.selectCard(this.gallery, positions.at(-1), { shiftKey: true });
  }

  /** Move the keyboard focus to the current gallery. */
  focusGallery() {
    this.gallery.element.focus({ preventScroll: true });
  }
}

export const selection = new Selection();
