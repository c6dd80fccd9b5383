// The state of each message, for each of its recipients.
//
// Events tell what has happened to a copy for good: it was delivered, acknowledged, or became a dead
// letter. They cannot tell who still has to read it, or that a lease ran out. `message.waiting` does.
import { ORCHESTRATOR } from "./crew.js";

/** Of a broadcast's copies, the first of these states speaks for the whole. */
const WORST_FIRST = ["dead", "pending", "unknown", "delivered", "requeued", "acknowledged"];

export const isBroadcast = (message) => message.to === null;

/** Nobody expects the orchestrator to read the copy that it gets of every broadcast. */
export const isOverheard = (message, inbox, copy) =>
  isBroadcast(message) && inbox === ORCHESTRATOR && (copy.state === "pending" || copy.reason === "recipient_gone");

export class Mail {
  /** The rows of messages, by id. Each has `copies` by inbox, `steps`, and a `state` for the whole. */
  #messages = new Map();
  /** The broadcasts whose recipients the relay has not named yet. */
  #unlisted = new Set();
  /** The messages whose `state` does not reflect their copies yet. */
  #changed = new Set();
  #hasMissedEvents = false;

  get(id) {
    return this.#messages.get(id);
  }

  add(message) {
    Object.assign(message, { state: "pending", copies: new Map(), steps: [] });
    this.#messages.set(String(message.seq), message);
    if (isBroadcast(message)) this.#unlisted.add(message);
  }

  forget(message) {
    this.#messages.delete(String(message.seq));
    this.#unlisted.delete(message);
  }

  noteGap() {
    this.#hasMissedEvents = true;
  }

  /** Adds {seq, at, what, agent, ...} to a message's life. False if the message is not known. */
  step(id, step) {
    const message = this.#messages.get(id);
    if (!message) return false;
    message.steps.push(step);
    if (step.what === "answered") message.outcome = step.isLate ? "answered late" : "answered";
    else if (step.what === "abandoned") message.outcome = "abandoned";
    else message.copies.set(step.agent, { state: step.what, seq: step.seq, reason: step.reason });
    this.#changed.add(message);
    return true;
  }

  /** Takes an answer of `message.waiting`, once every event up to its `clock` has been read. */
  settle({ inboxes, clock }) {
    const listed = [...this.#unlisted].filter(({ seq }) => seq <= clock);
    const waits = (message, inbox) => {
      const copy = message?.copies.get(inbox);
      const hasReturned = copy?.state === "delivered" && copy.seq <= clock;
      if (!message || (copy && !hasReturned)) return;
      message.copies.set(inbox, { state: "pending", hasReturned });
      this.#changed.add(message);
    };
    for (const { name, ids, more } of inboxes) {
      for (const id of ids) waits(this.#messages.get(id), name);
      // A broadcast that came after the last listed message is behind it in the same inbox.
      for (const message of more ? listed : []) {
        if (message.seq > Number(ids.at(-1)) && message.agent !== name) waits(message, name);
      }
    }
    for (const message of listed) {
      this.#unlisted.delete(message);
      this.#changed.add(message);
    }
    if (this.#hasMissedEvents) this.#markLostInGap(inboxes, clock);
  }

  /** Brings each message's `state` up to date, and says whether any needed that. */
  sumUp() {
    const hasNews = this.#changed.size > 0;
    for (const message of this.#changed) this.#sumUp(message);
    this.#changed.clear();
    return hasNews;
  }

  /** Marks the copies that have left their inbox during a gap in the events. */
  #markLostInGap(inboxes, clock) {
    this.#hasMissedEvents = false;
    const waiting = new Map(inboxes.map(({ name, ids, more }) => [name, { ids: new Set(ids), more }]));
    for (const [id, message] of this.#messages) {
      if (message.seq > clock) break;
      if (!message.copies.size && message.to) message.copies.set(message.to, { state: "pending" });
      for (const [inbox, copy] of message.copies) {
        if (copy.state !== "pending" || waiting.get(inbox)?.ids.has(id) || waiting.get(inbox)?.more) continue;
        copy.state = "unknown";
        this.#changed.add(message);
      }
    }
  }

  #sumUp(message) {
    const states = [...message.copies].filter(([inbox, copy]) => !isOverheard(message, inbox, copy)).map(([, copy]) => copy.state);
    const worst = this.#unlisted.has(message) ? "pending" : WORST_FIRST.find((state) => states.includes(state)) ?? "unread";
    const isOwed = message.ask && (worst === "delivered" || worst === "acknowledged");
    const alike = states.filter((state) => state === worst).length;
    message.state = message.outcome ?? (isOwed ? "unanswered" : worst);
    message.share = alike && alike < states.length ? `${alike} of ${states.length} ` : "";
  }
}
