/**
 * @file The data that `twinview.reporting.review.writer` embeds in the page.
 *
 * A row is an index into the manifest. A position is an index into the items of one section.
 */

/**
 * @typedef {object} Item One card of a section.
 * @property {number} row The image's row.
 * @property {string} caption Why the image is shown.
 * @property {?string} suggestedLabel The label that accepting the suggestion assigns.
 * @property {boolean} suggestsExclusion Whether accepting the suggestion excludes the image.
 * @property {string} overlayUrl The image with its heat map, or "".
 * @property {string} detailUrl The enlarged region around the heat map's peak, or "".
 */

/**
 * @typedef {object} Section
 * @property {Item[]} items
 * @property {number} itemsPerGroup The number of consecutive items that must stay side by side.
 * @property {number[]} clusterRows The rows that naming the section labels. Empty unless it is a cluster.
 */

/**
 * @typedef {object} PageData
 * @property {"single-label" | "multi-label" | "regression"} task
 * @property {string[]} classes The classes or tags in the order of their keys, with "" for a free key.
 * @property {Section[]} sections
 * @property {Object<number, {name: string, url: string, originalUrl: string}>} images The shown images, by row.
 * @property {Array<?string>} labels Each row's label when the page was written.
 * @property {string[]} statuses Each row's review status when the page was written, or "".
 * @property {string[]} clusters Each row's `cluster` cell, which is "" unless its label is inferred.
 * @property {string[]} heldOutSplits Each row's split if it is held out, and otherwise "".
 * @property {{header: string, rows: string[][], sharedCells: string}} csv The cells that the page cannot edit.
 * @property {object} format The constants and the name rules of the manifest reader.
 * @property {string} storageKey Identifies the page in localStorage.
 * @property {string} filenameStem The start of the name of a saved manifest.
 * @property {string[]} nextCommand The text before and after that name in the command that reads it.
 */

/** @type {PageData} */
export const pageData = JSON.parse(document.querySelector("#page-data").textContent);
