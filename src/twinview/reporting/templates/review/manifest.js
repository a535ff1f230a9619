/** @file The CSV text of the manifest, with the columns that `twinview.reporting.review.writer` lists in its header. */
import { UNSURE } from "review/annotations.js";
import { pageData } from "review/page_data.js";

const FORMULA_PATTERN = new RegExp(`^(?:${pageData.format.formulaPattern})`);

/** Format every row of the manifest, including those that the page does not show. */
export function formatManifest(annotations) {
  const { header, rows, sharedCells } = pageData.csv;
  const lines = rows.map(([pathCell, ...otherCells], row) => {
    const label = annotations.labels[row];
    // An empty cell alone would leave the earlier label in a classifier that stores it.
    const isCleared = label === null && pageData.labels[row] !== null;
    return [
      pathCell,
      formatCell(label),
      ...otherCells,
      label === null ? "" : annotations.clusters[row],
      annotations.statuses[row] || (isCleared ? UNSURE : ""),
      row === 0 ? formatCell(JSON.stringify(annotations.classes)) : "",
      sharedCells,
    ].join(",");
  });
  return [header, ...lines, ""].join("\r\n");
}

function formatCell(text) {
  if (text === null) return "";
  // A leading apostrophe keeps a spreadsheet from evaluating the text as a formula. The reader removes it.
  const escapedText = FORMULA_PATTERN.test(text) ? `'${text}` : text;
  return `"${escapedText.replaceAll('"', '""')}"`;
}
