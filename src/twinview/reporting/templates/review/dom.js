/** @file Helpers for creating elements and text. Users' text is only ever inserted as text nodes. */

const GOLDEN_ANGLE_DEGREES = 137.5; // As a hue step, it keeps the colors of consecutive indices distinct.

/** Create an element with the given properties, and append children, which are elements or strings. */
export function createElement(tagName, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tagName), properties);
  element.append(...children);
  return element;
}

/** Get the background color of a class or a cluster from its index. */
export function getColor(index) {
  return `hsl(${(index * GOLDEN_ANGLE_DEGREES) % 360} 70% 82%)`;
}

/** Format a count with its noun, such as "1 image" or "1,200 images". */
export function formatCount(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

/** Show the result of an action in the toolbar, from which screen readers announce it. */
export function showMessage(text, { isError = false } = {}) {
  const message = document.querySelector("#message");
  message.textContent = text;
  message.classList.toggle("error", isError);
}

/** Call `listener` when Enter is pressed in `input`. A form is not used, because a sandboxed frame blocks it. */
export function addEnterListener(input, listener) {
  input.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.isComposing || event.repeat) return;
    event.preventDefault();
    listener();
  });
}
