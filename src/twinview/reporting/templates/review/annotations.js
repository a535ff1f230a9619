/** @file The labels, statuses and classes that result from a sequence of edits. */
import { HAS_VALUES, findEquivalentName, joinNames, splitLabel } from "review/labels.js";
import { pageData } from "review/page_data.js";

export const { unsure: UNSURE, excluded: EXCLUDED } = pageData.format.statuses;

/**
 * The editable part of the manifest. An edit is a JSON object whose `type` names one of the methods here, and which is
 * that method's argument. Edits are stored in localStorage, so their keys are a saved format.
 */
export class Annotations {
  classes = [...pageData.classes];
  labels = [...pageData.labels];
  statuses = [...pageData.statuses];
  clusters = [...pageData.clusters];
  /** @type {Map<number, string>} The name of each named cluster, by section index. */
  clusterNames = new Map();
  /** @type {Set<number>} The rows that the user labeled individually, which naming a cluster never changes. */
  #editedRows = new Set();
  /** @type {Map<number, {label: ?string, cluster: string}>} What each row had before its cluster was named. */
  #replacedLabels = new Map();

  /** Add a class at the first free key, unless there is an equivalent one. Returns the class's spelling. */
  addClass({ name }) {
    const existingName = findEquivalentName(name, this.classes);
    if (existingName) return existingName;
    const freeIndex = this.classes.indexOf("");
    this.classes[freeIndex < 0 ? this.classes.length : freeIndex] = name;
    return name;
  }

  /** Rename a class, merge it into an existing `newName`, or delete it if that is null. No other key changes. */
  replaceClass({ name, newName }) {
    const classIndex = this.classes.indexOf(name);
    if (classIndex < 0) return; // Another tab has replaced it.
    this.classes[classIndex] = newName === null || this.classes.includes(newName) ? "" : newName;
    const replaceName = (label) => {
      const names = splitLabel(label);
      if (!names.includes(name)) return label;
      return joinNames(names.flatMap((other) => (other === name ? (newName ?? []) : other)));
    };
    this.labels = this.labels.map(replaceName);
    for (const replaced of this.#replacedLabels.values()) replaced.label = replaceName(replaced.label);
    for (const [sectionIndex, clusterName] of this.clusterNames) {
      if (clusterName === name) this.clusterNames.set(sectionIndex, newName ?? "");
    }
  }

  /** Give `rows` a label, or clear theirs if it is null. */
  setLabel({ rows, label }) {
    const registeredLabel = this.#registerNames(label);
    for (const row of rows) this.#labelRow(row, registeredLabel);
  }

  /** Add a tag to `rows`, or remove it. */
  setTag({ rows, name, isPresent }) {
    const tag = this.addClass({ name });
    for (const row of rows) {
      const tags = splitLabel(this.labels[row]).filter((other) => other !== tag);
      if (isPresent) tags.push(tag);
      // Reverting a mistyped key must not declare that an image has no tags.
      const isUnlabeled = !tags.length && pageData.labels[row] === null;
      this.#labelRow(row, isUnlabeled ? null : joinNames(tags));
    }
  }

  /** Mark `rows` as unsure or excluded, or remove the mark if `status` is "". Their labels stay. */
  setStatus({ rows, status }) {
    for (const row of rows) this.statuses[row] = status;
  }

  /** Label the rows that `listClusterTargets` lists, in place of the cluster's previous name. `name` may be "". */
  nameCluster({ sectionIndex, name, replacesLabels }) {
    for (const row of pageData.sections[sectionIndex].clusterRows) {
      const replaced = this.#replacedLabels.get(row);
      if (!this.#replacedLabels.delete(row)) continue;
      this.labels[row] = replaced.label;
      this.clusters[row] = replaced.cluster;
    }
    const label = this.#registerNames(name || null);
    this.clusterNames.set(sectionIndex, label ?? "");
    if (label === null) return;
    for (const row of this.listClusterTargets(sectionIndex, replacesLabels)) {
      if (this.labels[row] === label) continue; // An existing label does not become an inferred one.
      this.#replacedLabels.set(row, { label: this.labels[row], cluster: this.clusters[row] });
      this.labels[row] = label;
      this.clusters[row] = String(sectionIndex + 1);
    }
  }

  /** List the rows that naming a cluster labels: those without a status, that are neither held out nor edited. */
  listClusterTargets(sectionIndex, replacesLabels) {
    return pageData.sections[sectionIndex].clusterRows.filter((row) => {
      if (pageData.heldOutSplits[row] || this.statuses[row] || this.#editedRows.has(row)) return false;
      const ownLabel = this.#replacedLabels.has(row) ? this.#replacedLabels.get(row).label : this.labels[row];
      return replacesLabels || ownLabel === null;
    });
  }

  /** Count the rows that have each class or tag, including rows that the page does not show. */
  countNames() {
    const counts = new Map(this.classes.map((name) => [name, 0]));
    for (const label of this.labels) {
      for (const name of splitLabel(label)) counts.set(name, counts.get(name) + 1);
    }
    return counts;
  }

  /** Check whether a row has neither a label nor a status. */
  isPending(row) {
    return this.labels[row] === null && !this.statuses[row];
  }

  #registerNames(label) {
    if (label === null || HAS_VALUES) return label;
    return joinNames(splitLabel(label).map((name) => this.addClass({ name })));
  }

  #labelRow(row, label) {
    this.labels[row] = label;
    this.clusters[row] = "";
    if (this.statuses[row] === UNSURE) this.statuses[row] = "";
    this.#replacedLabels.delete(row);
    if (label === null && pageData.labels[row] === null) this.#editedRows.delete(row);
    else this.#editedRows.add(row);
  }
}
