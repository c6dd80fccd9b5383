// The page keeps only the beginning of a long value, so it has the relay search the rest.
import { isCut } from "../ui/format.js";
import { sleep } from "./relay.js";

const TYPING_PAUSE_MS = 200;
const REST_MS = 1000;
const LONGEST_QUERY = 512;

export class DeepSearch {
  /** The ids of what the relay has found. This is a new set whenever it changes. */
  ids = new Set();
  /** What has not been searched, as a sentence, or "". */
  caveat = "";
  #wanted = {};
  #cursor = 0;
  #isRunning = false;

  /** `sources` are values of `within` in `session.search`. */
  constructor(watch, sources, changed) {
    Object.assign(this, { watch, sources, changed });
  }

  /** Searches if some `item` is cut, and again when `version` changes. Events have a `seq`. */
  update(query, version, items, isItemCut = ({ text }) => isCut(text)) {
    const text = query.trim();
    if (text === this.#wanted.text && (!text || version === this.#wanted.version)) return;
    const first = text && items.find(isItemCut);
    if (text !== this.#wanted.text) [this.ids, this.#cursor, this.caveat] = [new Set(), 0, first ? "Searching the rest of long values…" : ""];
    this.#wanted = { text, version, first };
    if (first && !this.#isRunning) this.#run();
  }

  async #run() {
    this.#isRunning = true;
    for (let done = null; done !== this.#wanted && this.#wanted.first; ) {
      await sleep(done?.text === this.#wanted.text ? REST_MS : TYPING_PAUSE_MS);
      done = this.#wanted;
      if (done.first) await this.#search(done);
      this.changed();
    }
    this.#isRunning = false;
  }

  async #search({ text, first }) {
    // Events never change, so a search of them goes on where it stopped.
    const isHistory = this.sources.includes("events");
    const ids = new Set(isHistory ? this.ids : []);
    let caveat = "";
    try {
      if (text.length > LONGEST_QUERY) throw new RangeError();
      for (const within of this.sources) {
        for (let after = isHistory ? Math.max(this.#cursor, first.seq - 1) : 0; after !== null; ) {
          const page = await this.watch.call("session.search", { text, within, after });
          if (text !== this.#wanted.text) return;
          for (const id of page.ids) ids.add(id);
          if (page.forgotten >= first.seq) caveat = "Only the beginning of the oldest long values was searched, because the relay no longer has them.";
          after = page.cursor;
          this.#cursor = after ?? this.#cursor;
        }
      }
    } catch (error) {
      const cause = error instanceof RangeError ? `the query has more than ${LONGEST_QUERY} characters` : "the relay does not answer";
      caveat = `Only the beginning of long values was searched, because ${cause}.`;
    }
    if (text === this.#wanted.text) [this.ids, this.caveat] = [ids, caveat];
  }
}
