/**
 * @file The append-only log of the user's edits, which all tabs of a page share through localStorage.
 *
 * Each entry has a storage key of its own, so two tabs never overwrite each other. Every tab replays the entries in the
 * order of their keys, and so reaches the same annotations.
 */
import { Annotations } from "review/annotations.js";
import { pageData } from "review/page_data.js";

const KEY_PREFIX = `${pageData.storageKey}:`;
const TAB_ID = crypto.getRandomValues(new Uint32Array(1))[0].toString(36);

/** Dispatches "change" whenever the log has grown. */
class EditLog extends EventTarget {
  annotations = new Annotations();
  /** Whether every entry is in localStorage, which may be blocked or full. */
  isStored = true;
  /** @type {?{filename: string, time: number}} The latest save in any tab. */
  lastSave = null;
  hasUnsavedEdits = false;
  /** @type {Map<string, object>} The edits, and the entries of type "undo" and "save", by storage key. */
  #entries = new Map();
  #latestTime = 0;
  #undoStack = [];

  constructor() {
    super();
    this.#accessStorage((storage) => {
      storage.setItem(pageData.storageKey, "");
      storage.removeItem(pageData.storageKey);
    });
    this.loadEntries();
    // A suspended tab misses storage events, so it also catches up when it is focused.
    for (const type of ["storage", "focus"]) addEventListener(type, () => this.loadEntries());
  }

  get canUndo() {
    return this.#undoStack.length > 0;
  }

  /** Apply and store an edit, as `Annotations` defines it. `context` is what `undoEdit` will return. */
  appendEdit(edit, context = null) {
    this.#undoStack.push({ key: this.#storeEntry(edit), context });
    this.#applyEntry(edit);
    this.dispatchEvent(new Event("change"));
  }

  /** Revert this tab's latest edit, and return its context. */
  undoEdit() {
    const { key, context } = this.#undoStack.pop();
    this.#storeEntry({ type: "undo", key });
    this.#replayEntries();
    return context;
  }

  /** Record that the annotations were downloaded as `filename`, at `time` in milliseconds since the epoch. */
  recordSave(filename, time) {
    this.#storeEntry({ type: "save", filename, time });
    this.#replayEntries();
  }

  /** Read the entries that other tabs and earlier visits have stored. */
  loadEntries() {
    const previousCount = this.#entries.size;
    this.#accessStorage((storage) => {
      for (const key of Object.keys(storage)) {
        if (!key.startsWith(KEY_PREFIX) || this.#entries.has(key)) continue;
        this.#entries.set(key, JSON.parse(storage.getItem(key)));
        this.#latestTime = Math.max(this.#latestTime, Number.parseInt(key.slice(KEY_PREFIX.length), 10));
      }
    });
    if (this.#entries.size > previousCount) this.#replayEntries();
  }

  #storeEntry(entry) {
    this.#latestTime = Math.max(Date.now(), this.#latestTime + 1); // The order survives a clock that is set back.
    const key = `${KEY_PREFIX}${this.#latestTime}-${TAB_ID}`;
    this.#entries.set(key, entry);
    this.#accessStorage((storage) => storage.setItem(key, JSON.stringify(entry)));
    return key;
  }

  #applyEntry(entry) {
    this.hasUnsavedEdits = entry.type !== "save";
    if (entry.type === "save") this.lastSave = entry;
    else if (entry.type !== "undo") this.annotations[entry.type](entry);
  }

  #replayEntries() {
    const undoEntries = [...this.#entries.values()].filter((entry) => entry.type === "undo");
    const revertedKeys = new Set(undoEntries.map((entry) => entry.key));
    this.annotations = new Annotations();
    for (const key of [...this.#entries.keys()].sort()) {
      if (!revertedKeys.has(key)) this.#applyEntry(this.#entries.get(key));
    }
    this.dispatchEvent(new Event("change"));
  }

  #accessStorage(operation) {
    try {
      operation(localStorage); // In a sandboxed frame, even reading this property throws.
    } catch {
      this.isStored = false;
    }
  }
}

export const editLog = new EditLog();
