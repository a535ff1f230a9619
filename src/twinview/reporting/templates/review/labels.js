/**
 * @file The text of labels, and the rules for names, which come from the manifest reader.
 *
 * A label is null, a class name, the text of a set of tags, or the text of a number.
 */
import { pageData } from "review/page_data.js";

const { noTags, tagSeparator, integerPattern, nameRules } = pageData.format;
const compilePattern = (pattern) => new RegExp(`^(?:${pattern})$`, "isu");
const INTEGER_PATTERN = compilePattern(integerPattern);
const NAME_RULES = nameRules.map(({ pattern, message }) => ({ pattern: compilePattern(pattern), message }));

export const HAS_TAGS = pageData.task === "multi-label";
export const HAS_VALUES = pageData.task === "regression";
export const NO_TAGS = noTags;

/** List the classes or tags that a label consists of. */
export function splitLabel(label) {
  if (label === null || HAS_VALUES) return [];
  if (!HAS_TAGS) return [label];
  return label === NO_TAGS ? [] : label.split(tagSeparator);
}

/** Build the label that consists of `names`. It is the inverse of `splitLabel`. */
export function joinNames(names) {
  if (!HAS_TAGS) return names[0] ?? null;
  // The order is that of `sort_classes`, so that equal sets of tags have the same text here and in Python.
  const tags = [...new Set(names)].sort();
  if (tags.every((tag) => parseValue(tag) !== null)) tags.sort((first, second) => first - second);
  return tags.join(tagSeparator) || NO_TAGS;
}

/** Format a label for display. */
export function formatLabel(label) {
  if (label === null) return "no label";
  return HAS_TAGS ? splitLabel(label).join(", ") || "no tags" : label;
}

/** Normalize typed text as the reader normalizes a cell. */
export function normalizeName(text) {
  return text.trim().normalize("NFC");
}

/** Explain why the reader would refuse `name` or read it as no label. Returns null if it is valid. */
export function describeInvalidName(name) {
  const rule = NAME_RULES.find(({ pattern }) => pattern.test(name));
  return rule ? `“${name}” cannot be used. ${rule.message}` : null;
}

/** Find the one of `names` that the reader does not distinguish from `name`, as with Cat and cat, or 1.0 and 1. */
export function findEquivalentName(name, names) {
  if (names.includes(name)) return name;
  const key = getComparisonKey(name);
  return names.find((candidate) => getComparisonKey(candidate) === key);
}

/** Convert typed text to the label of a number. Returns null unless it is finite and has no comma. */
export function parseValue(text) {
  const value = Number(text);
  return text.trim() && Number.isFinite(value) ? String(value) : null;
}

function getComparisonKey(name) {
  const integer = INTEGER_PATTERN.exec(name)?.[1];
  // In character recognition, a and A are different classes. The round trip also equates ß with ss.
  return integer ?? ([...name].length === 1 ? name : name.toUpperCase().toLowerCase());
}
